"""Reading what a person typed."""

from collections.abc import Mapping
from datetime import UTC, datetime

from fanflow.errors import InvalidValue


def whole_number(given: Mapping[str, str], name: str) -> int | None:
    if not (text := given.get(name, "").strip()):
        return None
    if not (text.isdecimal() and len(text) < 10):
        raise InvalidValue(f"{name} must be a whole number below a billion, not {text!r:.40}.")
    return int(text)


def moment(given: Mapping[str, str], name: str) -> datetime | None:
    if not (text := given.get(name, "").strip()):
        return None
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidValue(f"{name} must be a time such as 2030-01-31T09:00, not {text!r:.40}.") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
