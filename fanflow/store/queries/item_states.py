"""The state that an unfinished item shows, which follows from its node, its run and the leases.

Storing it would make pause, cancel and every freed place rewrite rows, up to a million of them.
"""

from collections.abc import Sequence

from fanflow.reports import Progress
from fanflow.states import RunState, StepState
from fanflow.store.ranges import Ranges
from fanflow.store.rows import Lease, Node


class ItemStates:
    def __init__(self, run_state: str, node: Node, leases: Sequence[Lease]) -> None:
        self.node = node
        self.running_since = {
            index: lease.started_at for lease in leases for index in lease.running.indexes()
        }
        running = Ranges.of(self.running_since)
        reserved = Ranges.of(index for lease in leases for index in lease.held.indexes()) - running
        if node.free_places is None:
            ready = (node.startable | reserved).below(node.stop_index)
        else:
            ready = node.startable.lowest(node.free_places)
        self.derived: dict[StepState, Ranges] = {}
        """Where the items stored as pending really are, but for those at gates, which are pending."""
        if not node.finished:
            self.derived = {
                StepState.RUNNING: running,
                StepState.PAUSED
                if run_state == RunState.PAUSED and not node.spec.at_end
                else StepState.AVAILABLE: ready,
                StepState.PENDING: (node.unclaimed | node.suspects | reserved) - ready,
            }

    def of(self, index: int, stored: str) -> StepState:
        state = StepState(stored)
        if self.node.finished and not state.final:
            return StepState.CANCELLED
        return next((shown for shown, indexes in self.derived.items() if index in indexes), state)

    def progress(self) -> Progress:
        node, total = self.node, self.node.total or 0
        counts = {state.value: len(indexes) for state, indexes in self.derived.items()}
        if node.finished:
            counts[StepState.CANCELLED] = total - node.completed - node.discarded
        else:
            counts[StepState.RETRYING] = node.retrying
            counts[StepState.RUNNING] += node.delegated
            counts[StepState.PENDING] += node.gated
        return Progress(total=total, completed=node.completed, discarded=node.discarded, **counts)
