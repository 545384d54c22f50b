"""Values as text, since a browser's own numbers would lose digits."""

import datetime
import decimal
import functools
import itertools
import json
from typing import Any

import msgspec

from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Unreadable
from newsreel.formats.json.values import dumps
from newsreel.messages.subscribe.blocks import Message, with_metadata
from newsreel.model.units import unix_micros

MAX_CELL_CHARACTERS = 200
MAX_NAME_CHARACTERS = 1000
MAX_COLUMNS = 100


def text_of(value: Any) -> str:
    """Its JSON, but with no quotes around it."""
    if type(value) is str:
        return value
    text = json_of(value)
    return str(msgspec.json.decode(text)) if text.startswith(b'"') else text.decode()


def json_of(value: Any) -> bytes:
    try:
        return dumps(value)
    except RecordError:
        # It has half of a surrogate pair, which only an escape can spell.
        return json.dumps(value, default=str).encode()


def row_of(message: Message) -> dict[str, Any]:
    """A line of a table's page. What is not an object, or is bad, is shown `whole`."""
    row, value = _place_of(message), message.value
    row["cells"] = []
    if type(value) is Unreadable:
        start = value.data[: 4 * MAX_CELL_CHARACTERS].rstrip(b"\r\n")
        row["whole"] = _cell(start.decode(errors="backslashreplace"))
    elif isinstance(value, dict):
        fields = itertools.islice(value.items(), MAX_COLUMNS)
        row["cells"] = [(_cut(name, MAX_NAME_CHARACTERS), _cell(field)) for name, field in fields]
    else:
        row["whole"] = _cell(value)
    if message.key is not None:
        row["key"] = _cell(carried_text(message.key))
    if message.headers:
        pairs = (f"{name}={carried_text(one)}" for name, one in message.headers.items())
        row["headers"] = _cell(", ".join(pairs))
    return row


def whole_of(message: Message) -> dict[str, Any]:
    """All of a record. `content` is its JSON, as other doors give it, or a bad one's bytes."""
    value = message.value
    content = (
        value.data if type(value) is Unreadable else _indented(json_of(with_metadata(message)))
    )
    return _place_of(message) | {
        "offset": message.offset,
        "key": None if message.key is None else carried_text(message.key),
        "headers": [(name, carried_text(one)) for name, one in message.headers.items()],
        "content": content,
    }


def micros_of(message: Message) -> int:
    assert message.time is not None
    return _micros(message.time)


@functools.lru_cache(maxsize=1)
def _micros(time: datetime.datetime) -> int:
    """Neighbours mostly share one time."""
    return unix_micros("time", time)


def _place_of(message: Message) -> dict[str, Any]:
    place = {"journal": message.journal, "number": message.number, "time": micros_of(message)}
    if type(message.value) is Unreadable:
        place["bad"] = _cut(message.value.reason, MAX_NAME_CHARACTERS)
    return place


def _indented(text: bytes) -> bytes:
    try:
        return msgspec.json.format(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def carried_text(value: Any) -> str:
    """Keys and headers that came as bytes are mostly text."""
    return value.decode(errors="backslashreplace") if type(value) is bytes else text_of(value)


def _cell(value: Any) -> tuple[str, str]:
    is_number = type(value) in (int, float, decimal.Decimal)
    kind = "number" if is_number else "null" if value is None else "text"
    return kind, _cut(text_of(value), MAX_CELL_CHARACTERS)


def _cut(text: str, most: int) -> str:
    cut = text if len(text) <= most else f"{text[:most]}…"
    return cut.encode(errors="backslashreplace").decode()
