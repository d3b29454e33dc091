"""Text for people and JSON for programs. Neither lets users' text steer the terminal."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict
from datetime import datetime
from itertools import islice
from typing import Any

import click
from rich.cells import cell_len

from fanflow.redaction import without_url_passwords

# Beyond the controls that JSON always escapes: DEL, the 8-bit controls, line separators,
# the characters that reorder text, and lone surrogates.
_UNSAFE_IN_JSON = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_ROWS_PER_PAGE = 1000


def printable(text: str) -> str:
    """One line, with control characters spelled out and the passwords of URLs masked."""
    return re.sub(
        f"[\x00-\x1f{_UNSAFE_IN_JSON}]", lambda found: ascii(found[0])[1:-1], without_url_passwords(text)
    )


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def local_time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""


def time_taken(start: datetime | None, end: datetime | None) -> str:
    return f"{(end - start).total_seconds():.2f} s" if start and end else ""


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns are sized a page at a time, so that a million rows need no more memory than a thousand."""
    remaining = iter(rows)
    widths = [0] * len(header)
    page = [header, *islice(remaining, _ROWS_PER_PAGE)]
    while page:
        cells = [[printable(cell) for cell in row] for row in page]
        widths = [max(width, *(cell_len(row[at]) for row in cells)) for at, width in enumerate(widths)]
        click.echo("\n".join(_padded(row, widths) for row in cells))
        page = list(islice(remaining, _ROWS_PER_PAGE))


def print_fields(fields: Iterable[tuple[str, str | None]]) -> None:
    for label, value in fields:
        if value:
            click.echo(f"{label + ':':<13}" + printable_lines(value).replace("\n", "\n" + " " * 13))


def print_json_text(text: str, end: str = "\n") -> None:
    click.echo(re.sub(f"[{_UNSAFE_IN_JSON}]", lambda found: f"\\u{ord(found[0]):04x}", text) + end, nl=False)


def print_json(value: object, end: str = "\n") -> None:
    print_json_text(without_url_passwords(json.dumps(value, ensure_ascii=False, default=_plain)), end)


def print_json_list(values: Iterable[object]) -> None:
    """Prints as it goes, one element a line."""
    count = 0
    for count, value in enumerate(values, 1):
        click.echo("[" if count == 1 else ",\n", nl=False)
        print_json(value, end="")
    click.echo("]" if count else "[]")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what users' code prints, also from C or a subprocess, out of the command's own output."""
    stdout = sys.stdout
    stdout.flush()
    with ExitStack() as stack:
        saved = os.dup(1)
        stack.callback(os.close, saved)
        os.dup2(2, 1)
        stack.callback(os.dup2, saved, 1)
        stack.callback(stdout.flush)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


class LogPrinter(logging.Handler):
    """Shows warnings when the application has set up no logging of its own."""

    def __init__(self, tracebacks: bool) -> None:
        super().__init__(logging.WARNING)
        self._tracebacks = tracebacks

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record) if self._tracebacks else record.getMessage()
            if not self._tracebacks and record.exc_info and (error := record.exc_info[1]):
                text += f" ({type(error).__name__}: {error})"
            # Not click.echo, which would write through the live progress bar.
            print(printable_lines(text), file=sys.stderr)
        except Exception:
            self.handleError(record)


def _padded(row: Sequence[str], widths: Sequence[int]) -> str:
    cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
    return "  ".join(cells).rstrip()


def _plain(value: Any) -> object:
    return value.isoformat() if isinstance(value, datetime) else asdict(value)
