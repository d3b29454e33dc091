"""XML to JSON values, and back."""

import re
from typing import Any
from xml.parsers.expat import ExpatError
from xml.sax.saxutils import escape

import xmltodict

from fanflow.documents.errors import HandlerError
from fanflow.documents.values import MAX_DEPTH, as_text, kind_of

_QUOTES = {'"': "&quot;", "'": "&apos;"}
# The two ranges have signs, such as a raised 2, that are letters or digits to Python and not to XML.
_ILLEGAL_IN_TAG = re.compile(r"^(?=\d|$)|^[.-]|[^\w.-]|[\xaa-\xbe\u2190-\u2bff]")


def from_xml(text: Any) -> Any:
    """The content of the root element."""
    if not isinstance(text, str):
        raise HandlerError("VALIDATION_ERROR", f"the source must be XML text, but is {kind_of(text)}")
    try:
        (content,) = xmltodict.parse(
            text, cdata_key="$text", force_cdata=True, disable_entities=True, postprocessor=_member
        ).values()
    except (ExpatError, ValueError) as error:
        raise HandlerError("VALIDATION_ERROR", f"the source cannot be read as XML: {error}") from None
    return content


def _member(path: list[Any], key: str, value: Any) -> tuple[str, Any]:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return key, {} if value is None else value


def to_xml(value: Any, name: str) -> str:
    if isinstance(value, dict):
        content = "".join(to_xml(value[key], key) for key in sorted(value))
    elif isinstance(value, list):
        content = "".join(to_xml(member, "item") for member in value)
    else:
        content = "" if value is None else escape(as_text(value), _QUOTES)
    tag = _ILLEGAL_IN_TAG.sub("_", name)
    return f"<{tag}>{content}</{tag}>"
