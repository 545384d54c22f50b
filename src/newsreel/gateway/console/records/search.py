"""Whether a record has the value that somebody is looking for."""

import contextlib
import decimal
from collections.abc import Iterable, Mapping
from typing import Any

from newsreel.formats.framing import Unreadable
from newsreel.gateway.console.records.cells import carried_text, text_of
from newsreel.messages.subscribe.blocks import Message
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.schema import Schema

KEY, HEADERS = "_key", "_headers"


class Search:
    """`field` is a column or a path with dots into one. If it is empty, any field will do.

    A value is compared as the page shows it, and a number also by its worth.
    """

    def __init__(self, field: str, value: str, contains: bool, schema: Schema | None) -> None:
        self._field, self._contains = field, contains
        self._text = value.casefold() if contains else value
        self._number: decimal.Decimal | None = None
        with contextlib.suppress(ArithmeticError):
            if (number := decimal.Decimal(value)).is_finite():
                self._number = number
        known = [*(schema or ()), KEY, HEADERS]
        if schema and field and not any(f"{field}.".startswith(f"{name}.") for name in known):
            raise InvalidInputError(
                f"the table has no column {field[:200]!r}."
                + (suggestion(field, known) or " Leave the field empty to look in all.")
            )

    def matches(self, message: Message) -> bool:
        value, field = message.value, self._field
        if type(value) is Unreadable:
            return not field and self._is_it(value.data.decode(errors="replace"))
        if not field:
            return self._holds(value) or self._holds([*_carried(message).values()])
        if type(value) is dict and field in value:
            return self._holds(value[field])
        found = _at(value, field) or _at(_carried(message), field)
        return self._holds(found or None)

    def _holds(self, value: Any) -> bool:
        if isinstance(value, Mapping):
            return any(map(self._holds, value.values()))
        return any(map(self._holds, value)) if type(value) is list else self._is_it(value)

    def _is_it(self, value: Any) -> bool:
        if self._contains:
            return value is not None and self._text in text_of(value).casefold()
        if type(value) in (int, decimal.Decimal) and self._number is not None:
            return bool(value == self._number)
        if type(value) is float and self._number is not None:
            return value == float(self._number)
        return text_of(value) == self._text


def _carried(message: Message) -> dict[str, Any]:
    carried: dict[str, Any] = {} if message.key is None else {KEY: carried_text(message.key)}
    if message.headers:
        carried[HEADERS] = [{name: carried_text(one)} for name, one in message.headers.items()]
    return carried


def _at(value: Any, path: str) -> list[Any]:
    """All that lies at a path. A name may itself have dots, and an array is looked through."""
    if type(value) is list:
        return [found for item in value for found in _at(item, path)]
    fields: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, Mapping) else ()
    found = []
    for name, field in fields:
        if name == path:
            found.append(field)
        elif path.startswith(f"{name}."):
            found += _at(field, path.removeprefix(f"{name}."))
    return found
