"""What runs a lane's claims: `serial` for functions, `concurrent` for async ones, or `children`."""

from typing import Protocol

from fanflow.store.queries.streams import PAGE_BYTES
from fanflow.store.ranges import Ranges
from fanflow.store.report import Report
from fanflow.store.transitions.claiming import Claim

LARGEST_BATCH = 1_000
"""Also bounds how many items a crash leaves to be rerun one by one."""


def batch_by_size(claim: Claim, report: Report) -> int:
    """How many more items like these make a claim of bounded memory."""
    rows, outputs = claim.answer.rows, report.done.outputs
    size = sum([len(row[0] or "") for row in rows]) // len(rows) + sum(map(len, outputs)) // (
        len(outputs) or 1
    )
    return max(1, min(PAGE_BYTES // (size + 1), LARGEST_BATCH))


class Crew(Protocol):
    def room(self) -> int:
        """How many items to claim next."""

    def begin(self, claim: Claim) -> None:
        """Take note of a claim that comes with the node's inputs, as the first does."""

    def running(self) -> Ranges:
        """The items whose calls go on between rounds."""

    def work(self, claim: Claim, locked_at: float) -> Report:
        """Return when there is something to record. It raises only what is ending the process."""

    def close(self) -> None:
        """Return once none of its handlers is running."""
