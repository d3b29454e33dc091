"""A built workflow: all that the store needs to know, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

from fanflow.graph.references import Reference

GRAPH_FORMAT = 1
"""Raised when a stored graph can hold something that earlier workers would misread."""

OnDepFailure = Literal["fail_run", "cancel_branch"]
OnItemFailure = Literal["cancel", "drain"]


@dataclass(frozen=True, slots=True)
class PlannedNode:
    name: str
    step: str
    version: int
    queue: str | None
    priority: int | None
    timeout: float | None
    retention: float | None
    max_reclaims: int
    is_action: bool
    inputs: tuple[Reference, ...]
    """One per input given, so fewer where defaults apply. A fan-out's first gives its list of items."""
    dependencies: tuple[str, ...]
    """The nodes that `inputs` and `after` name, each once."""
    fan_out: bool = False
    max_parallel: int | None = None
    on_dep_failure: OnDepFailure = "fail_run"
    on_item_failure: OnItemFailure = "cancel"


@dataclass(frozen=True, slots=True)
class Plan:
    workflow: str
    input: str
    """JSON text; `null` for a workflow that takes nothing."""
    nodes: tuple[PlannedNode, ...]
    """Each comes after its dependencies."""
    result: Reference | None
    result_type: Any
    """The annotation through which the result is decoded."""
