"""The state that an unfinished item shows, which follows from its node, its run and the leases.

Storing it would make pause, cancel and every freed place rewrite rows, up to a million of them.
"""

from collections.abc import Sequence

from fanflow.reports import Progress
from fanflow.states import RunState, StepState
from fanflow.store.ranges import Ranges, only
from fanflow.store.rows import Lease, Node


class ItemStates:
    def __init__(self, run_state: str, node: Node, leases: Sequence[Lease]) -> None:
        self.node = node
        self.running_since = {lease.start: lease.started_at for lease in leases}
        reserved = [range(lease.start + 1, lease.stop) for lease in leases]
        if node.free_places is None:
            ready = node.startable.plus(*reserved).below(node.stop_index)
        else:
            ready = node.startable.lowest(node.free_places)
        self.derived: dict[StepState, Ranges] = {}
        """Where the items stored as pending really are."""
        if not node.finished:
            self.derived = {
                StepState.RUNNING: Ranges().plus(*map(only, self.running_since)),
                StepState.PAUSED if run_state == RunState.PAUSED else StepState.AVAILABLE: ready,
                StepState.PENDING: node.unclaimed.plus(*node.suspects, *reserved).minus(ready),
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
        return Progress(total=total, completed=node.completed, discarded=node.discarded, **counts)
