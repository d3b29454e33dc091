"""The kinds of argument that several commands take."""

import re
from datetime import timedelta
from pathlib import Path

import click

from fanflow.cli.exits import Failure

_UNITS = {"": "seconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", text)
    if not found:
        raise ValueError(f"{text!r} is not a duration. Give a number and s, m, h or d, such as 90s or 7d.")
    span = timedelta(**{_UNITS[found[2]]: float(found[1])})
    if span > timedelta(days=36_500):
        raise ValueError(f"{text!r} is over 100 years. Give a shorter duration.")
    return span


def text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{value!r} is not valid UTF-8.") from None
    return value


def read_input(argument: str) -> str:
    """The JSON text that an INPUT argument stands for: itself, `@file`, or `-` for standard input."""
    source = "standard input" if argument == "-" else repr(argument.removeprefix("@"))
    try:
        if argument == "-":
            with click.open_file("-", "rb") as stdin:
                data: bytes = stdin.read()
        elif argument.startswith("@"):
            data = Path(argument[1:]).read_bytes()
        else:
            return argument
        # The -sig form drops the byte order mark that Windows editors put first.
        return data.decode("utf-8-sig")
    except OSError as error:
        raise Failure(f"Cannot read the input from {source}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise Failure(f"The input from {source} is not UTF-8. Save it as UTF-8 and try again.") from error


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_argument = click.argument("run_id", metavar="RUN", type=text)
timeout_option = click.option(
    "--timeout", type=duration, metavar="DURATION", help="Stop waiting after this long, such as 90s or 5m."
)
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
