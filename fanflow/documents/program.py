"""Documents made ready to run: in order, flattened, with their expressions compiled."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, Field

from fanflow.documents.expressions import Logic
from fanflow.documents.secrets import Secrets
from fanflow.documents.shape import ContextPath, Document, Group, Task
from fanflow.documents.sites import sites_in
from fanflow.documents.values import parse

Family: TypeAlias = Literal[
    "ExtString", "ExtArray", "ExtObject", "ExtMath", "ExtControl", "ErrorHandling", "DateTime"
]


class Options(BaseModel):
    """Those that change what documents mean, and so are kept with each run."""

    operator_families: list[Family]
    max_sweeps: Annotated[int, Field(ge=1)]
    error_mirror: ContextPath | None
    error_mirror_size: Annotated[int, Field(ge=1)]


class Definition(BaseModel):
    documents: list[Document]
    options: Options


class GroupStart(NamedTuple):
    group: Group
    length: int
    """How many instructions to pass over if its condition is not met."""


class Halt:
    """The end of a terminal group."""


Instruction: TypeAlias = Task | GroupStart | Halt


@dataclass(frozen=True)
class Routine:
    document: Document
    instructions: list[Instruction]
    """Those of `loop.setup`, and then those of a sweep."""
    sweep_start: int


class Program:
    def __init__(self, text: str, secrets: Secrets) -> None:
        definition = Definition.model_validate(parse(text))
        self.options = definition.options
        self.logic = Logic(self.options.operator_families, secrets)
        self.routines: list[Routine] = []
        for document in sorted(definition.documents, key=lambda document: document.priority):
            setup = list(_flatten(document.loop.setup if document.loop else []))
            self.routines.append(Routine(document, [*setup, *_flatten(document.tasks)], len(setup)))
            for site in sites_in(document):
                self.logic.keep(site.source)


def _flatten(steps: list[Task | Group]) -> Iterator[Instruction]:
    for step in steps:
        if isinstance(step, Task):
            yield step
        else:
            members = [*_flatten(step.tasks), *[Halt()] * step.terminal]
            yield GroupStart(step, len(members))
            yield from members
