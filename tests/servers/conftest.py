from tests.behaviour.conftest import journal, new_cluster, stack

__all__ = ["journal", "new_cluster", "stack"]
