"""Documents named on the command line, with what their handlers' module declares."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fanflow.cli.importing import import_module
from fanflow.errors import BuildError
from fanflow.graph.step import Step

if TYPE_CHECKING:
    from fanflow.documents import Documents

handlers_option = click.option(
    "--handlers",
    metavar="MODULE",
    help="For a document: the module or path.py that has its handlers, CONNECTORS and SECRETS.",
)


def is_document(argument: str) -> bool:
    return argument.lower().endswith(".json")


def load_documents(file: str, handlers: str | None) -> Documents:
    from fanflow.documents import Documents  # Other commands need not wait for its dependencies.

    return Documents(Path(file), **declared_in(handlers))


def declared_in(location: str | None) -> dict[str, Any]:
    """The keywords of `Documents` and `validate`."""
    from fanflow.documents.handlers import Handler, as_handler

    if location is None:
        return {}
    names = vars(import_module(location))
    # isinstance would wake lazy proxies, such as Flask's request and Django's settings.
    handlers = [value for value in names.values() if issubclass(type(value), Handler)]
    taken = {handler.name for handler in handlers}
    for step in {value for value in names.values() if issubclass(type(value), Step)}:
        if step.name not in taken:
            with suppress(BuildError):  # The module may have steps that were never meant as handlers.
                handlers.append(as_handler(step))
    return {
        "handlers": handlers,
        "connectors": names.get("CONNECTORS", {}),
        "secrets": names.get("SECRETS", {}),
    }
