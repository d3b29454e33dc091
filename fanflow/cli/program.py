"""What the `fanflow` program does to its process, and a group mounted elsewhere must not."""

import io
import logging
import os
import sys
import threading

from fanflow.cli.exits import Exit
from fanflow.cli.groups import standalone
from fanflow.cli.printing import LogPrinter


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON in a pipe or a file is UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    logging.lastResort = LogPrinter(tracebacks=False)
    try:
        standalone(prog_name="fanflow")
    except SystemExit as end:
        if end.code in (Exit.INTERRUPTED, Exit.TIMED_OUT) and _threads_would_delay_exit():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(int(end.code))
        raise


def _threads_would_delay_exit() -> bool:
    """Python would wait for the embedded handlers that the user has just given up on."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    # It waits for an executor's threads even when they are daemons, as the embedded worker's are.
    return any(not thread.daemon or thread.name.startswith("fanflow-worker") for thread in others)
