"""What runs a lane's claims: `serial` for functions, `concurrent` for async ones, or `children`."""

from typing import Protocol

from fanflow.store.report import Report
from fanflow.store.transitions.claiming import Claim

LARGEST_BATCH = 1_000
"""Also bounds how many items a crash leaves to be rerun one by one."""


class Crew(Protocol):
    def room(self) -> int:
        """How many items to claim next."""

    def work(self, claim: Claim, locked_at: float) -> Report:
        """Return when there is something to record. It raises only what is ending the process."""

    def close(self) -> None:
        """Return once none of its handlers is running."""
