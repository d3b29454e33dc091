"""Exit codes, and which error ends in which."""

from enum import IntEnum

import click

from fanflow import errors
from fanflow.cli.printing import printable_lines


class Exit(IntEnum):
    RUN_FAILED = 1
    BAD_INPUT = 2
    RUN_CANCELLED = 3
    NOT_FOUND = 4
    WRONG_STATE = 5
    DATABASE = 6
    NOT_READY = 7
    TIMED_OUT = 124
    INTERRUPTED = 130


_EXIT_FOR_ERROR = (
    ((errors.RunNotFound, errors.UnknownNode), Exit.NOT_FOUND),
    ((errors.InvalidState, errors.RunNotCompleted), Exit.WRONG_STATE),
    ((errors.DatabaseUnavailable, errors.SchemaOutdated), Exit.DATABASE),
)


class Failure(click.ClickException):
    """Ends the command with a message on standard error and no traceback."""

    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(printable_lines(message))
        self.exit_code = int(code)  # type: ignore[misc]  # click reads it from the instance

    @classmethod
    def from_error(cls, error: errors.FanflowError) -> "Failure":
        codes = (code for types, code in _EXIT_FOR_ERROR if isinstance(error, types))
        return cls(str(error), next(codes, Exit.BAD_INPUT))
