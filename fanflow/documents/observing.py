"""Tells an application's observer how a run of documents is going."""

import logging
from types import SimpleNamespace
from typing import Any

logger = logging.getLogger("fanflow.documents")


class ObserverEvent(SimpleNamespace):
    """Has `type`, such as `task_finished`, and the fields of that type of event."""

    type: str


def notify(observer: Any, type: str, **fields: Any) -> None:
    """An observer has a method for each type of event that it wants, or is a function that takes them all."""
    listener = getattr(observer, type, observer)
    if callable(listener):
        try:
            listener(ObserverEvent(type=type, **fields))
        except Exception:
            logger.exception("The observer raised on %s, and the run goes on", type)
