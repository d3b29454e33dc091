"""Running a generator step, whose list goes to the store a page at a time."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from itertools import count
from math import inf
from time import monotonic
from typing import Any

from fanflow.errors import Cancelled, TooManyItems
from fanflow.runtime.calls import Caller
from fanflow.runtime.engine import Engine
from fanflow.runtime.event_loop import loop_thread
from fanflow.runtime.hand import COMMIT_WINDOW
from fanflow.step_context import StepContext
from fanflow.store.queries.streams import PAGE_BYTES, PAGE_ITEMS
from fanflow.store.transitions.claiming import Round
from fanflow.store.transitions.generating import add_page

# A character may take four bytes, and the last element of a page overshoots it.
_PAGES_PER_LARGEST_VALUE = 8


def store_list(engine: Engine, round: Round, caller: Caller, generated: Any, context: StepContext) -> None:
    elements = _drive(generated, context) if isinstance(generated, AsyncIterator) else iter(generated)
    try:
        _store(engine, round, caller, elements, context)
    finally:
        # Its `finally` blocks run now, inside the step's hooks, and not whenever it is collected.
        if isinstance(generated, AsyncGenerator):
            loop_thread().run(_close(generated), context)
        elif isinstance(generated, Generator):
            generated.close()


def _store(
    engine: Engine, round: Round, caller: Caller, elements: Iterator[Any], context: StepContext
) -> None:
    dialect, total = engine.database.dialect, 0
    page_size = min(PAGE_BYTES, (dialect.largest_value or inf) / _PAGES_PER_LARGEST_VALUE)
    for number in count():
        page, size, ended = [], 0, True
        with caller.interruption(context):
            for element in elements:
                page.append(text := caller.encode(element, context))
                size += len(text) + 1
                if len(page) == PAGE_ITEMS or size >= page_size or context.unwanted:
                    ended = False
                    break
        dialect.check_size("a page of the list", len(",".join(page).encode()) + 2)
        if (page or not number) and not engine.commit(add_page, round.node_id, round.lease_id, number, page):
            context.mark_unwanted()
            raise Cancelled(f"the list of {context.node} is no longer wanted")
        if (total := total + len(page)) > caller.max_items:
            raise TooManyItems(
                f"{context.node} has yielded more than max_items ({caller.max_items:,}). "
                "Make it end sooner, or raise the limit."
            )
        if ended:
            return


async def _close(generator: AsyncGenerator[Any, Any]) -> None:
    await generator.aclose()


def _drive(generator: AsyncIterator[Any], context: StepContext) -> Iterator[Any]:
    async def some() -> list[Any]:
        elements, until = [], monotonic() + COMMIT_WINDOW
        async for element in generator:
            elements.append(element)
            if monotonic() > until:
                break
        return elements

    while elements := loop_thread().run(some(), context):
        yield from elements
