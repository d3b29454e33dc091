"""Lengths of time, given as seconds or as a timedelta."""

import reprlib
import sys
from datetime import timedelta
from typing import TypeAlias

from fanflow.errors import BuildError

Duration: TypeAlias = float | timedelta


def to_seconds(duration: Duration, what: str) -> float:
    """`what` names the option in the error."""
    seconds: object = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise BuildError(f"{what} must be a number of seconds or a timedelta, not {reprlib.repr(duration)}")
    if not 0 <= seconds <= sys.float_info.max:
        raise BuildError(f"{what} must be finite and not negative, not {reprlib.repr(duration)}")
    return float(seconds)
