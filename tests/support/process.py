"""Background processes that cannot outlive the test that started them."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tests.support.waiting import wait_until

REPOSITORY = Path(__file__).resolve().parents[2]

# Leads the process group and ends it when its input closes, which happens however the test process dies.
_GUARD = "trap '' HUP INT QUIT TERM; read line; kill -s KILL 0"


def clean_environment() -> dict[str, str]:
    """The environment without the variables that would redirect fanflow or Celery."""
    return {name: value for name, value in os.environ.items() if not is_setting(name)}


def is_setting(variable: str) -> bool:
    return variable.startswith(("FANFLOW_", "CELERY_")) and not variable.startswith("FANFLOW_TEST_")


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(
        self, command: Sequence[str], log_path: Path, env: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.log_path = log_path
        self._guard = subprocess.Popen(["sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=env,
                process_group=self._guard.pid,
                **options,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def log(self) -> str:
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def wait_until_ready(self, is_ready: Callable[[], object], timeout: float = 60) -> None:
        with suppress(TimeoutError):
            wait_until(lambda: is_ready() or not self.alive, timeout=timeout)
        if not (self.alive and is_ready()):
            self.kill()
            raise RuntimeError(f"{self._process.args} did not start:\n{self.log()}")

    def send_signal(self, number: int) -> None:
        """Signal the main process alone."""
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        """Signal the main process and its children."""
        os.killpg(self._guard.pid, number)

    def wait(self, timeout: float = 30) -> int:
        return self._process.wait(timeout)

    def stop(self, number: int = signal.SIGTERM, timeout: float = 30) -> int:
        """Ask the process to end, wait until it has, and return its exit code."""
        self.send_signal(number)
        try:
            return self.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the process and its children at once, with no chance to tidy up."""
        # Until the guard is reaped, its id cannot pass to an unrelated group.
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                self.signal_group(signal.SIGKILL)
            self._guard.communicate()
        self._process.wait()
