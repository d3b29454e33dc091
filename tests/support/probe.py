"""Gates and a call log, kept in files so that a test and its handlers can share them across processes.

@step
def work(number: int, probe: Probe) -> int:
    probe.record(number)
    probe.wait_at("go")
    return number

run = flow.submit(job, probe)
probe.wait_for_calls(2)
probe.open("go")
"""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.waiting import wait_until


@dataclass(frozen=True)
class Call:
    value: Any
    pid: int
    time: float


@dataclass(frozen=True)
class Probe:
    """Travels to handlers as an ordinary input. Gates start closed."""

    directory: str

    def open(self, gate: str = "gate") -> None:
        self._gate(gate).touch()

    def close(self, gate: str = "gate") -> None:
        self._gate(gate).unlink(missing_ok=True)

    def is_open(self, gate: str = "gate") -> bool:
        return self._gate(gate).exists()

    def wait_at(self, gate: str = "gate", timeout: float = 60) -> None:
        wait_until(lambda: self.is_open(gate), f"gate {gate!r} to open", timeout)

    def first_time(self, name: str) -> bool:
        """True for exactly one caller of each name, in whichever process."""
        try:
            Path(self.directory, f"{name}.once").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def record(self, value: Any = None, log: str = "calls") -> None:
        line = json.dumps([value, os.getpid(), time.time()]) + "\n"
        # One unbuffered append keeps the lines of different processes apart.
        with self._log(log).open("ab", buffering=0) as file:
            file.write(line.encode())

    def calls(self, log: str = "calls") -> list[Call]:
        path = self._log(log)
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [Call(*json.loads(line)) for line in whole_lines]

    def values(self, log: str = "calls") -> list[Any]:
        return [call.value for call in self.calls(log)]

    def wait_for_calls(self, count: int = 1, log: str = "calls", timeout: float = 30) -> list[Call]:
        wait_until(lambda: len(self.calls(log)) >= count, f"{count} entries in log {log!r}", timeout)
        return self.calls(log)

    def _gate(self, name: str) -> Path:
        return Path(self.directory, f"{name}.gate")

    def _log(self, name: str) -> Path:
        return Path(self.directory, f"{name}.jsonl")
