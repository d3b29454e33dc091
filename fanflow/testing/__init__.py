"""Test workflows with no servers and no waiting."""

from fanflow.testing.direct_calls import step_context
from fanflow.testing.environment import Environment

__all__ = ["Environment", "step_context"]
