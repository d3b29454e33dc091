"""The `fanflow` command. It reaches runs only through the public client."""

from fanflow.cli.groups import group_for
from fanflow.cli.program import main

__all__ = ["group_for", "main"]
