"""A schema for JSON records that came without one, such as those that `curl` appended."""

import contextlib
import decimal
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from newsreel.client.blocking import inner
from newsreel.client.tables import Table
from newsreel.formats.framing import JSON_LINES, Framing
from newsreel.formats.json.values import loads
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import MAX_NESTING, MAX_PRECISION, DataType, Schema, check_schema

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient
    from newsreel.client.journals import JournalClient

# An object with more distinct keys than this holds data in its keys, and stays JSON.
MAX_FIELDS = 1000
_EXACT_IN_A_DOUBLE = 2**53
_JSON = DataType("json")


class Inference:
    """The narrowest type that keeps every JSON value that it was given.

    Values of mixed kinds, numbers that a double would round and objects whose keys cannot name
    columns are of type json. Text stays text, whatever it looks like.
    """

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._lowest = self._highest = 0
        self._item: Inference | None = None
        self._fields: dict[str, Inference] = {}
        self._only_json = False

    def add(self, values: Iterable[Any]) -> None:
        """Values as `json_values.loads` gives them."""
        values = [value for value in values if value is not None]
        kinds = set(map(type, values))
        self._kinds |= kinds
        if self._only_json or not values:
            return
        if decimal.Decimal in kinds:
            exact = (value for value in values if type(value) is decimal.Decimal)
            self._only_json = any(decimal.Decimal(repr(float(n))) != n for n in exact)
        if int in kinds:
            integers = [value for value in values if type(value) is int]
            self._lowest = min(self._lowest, min(integers))
            self._highest = max(self._highest, max(integers))
        if kinds <= {list, dict} and self._depth >= MAX_NESTING // 2:
            self._only_json = True
        elif kinds == {list}:
            self._item = self._item or Inference(self._depth + 1)
            self._item.add(item for value in values for item in value)
        elif kinds == {dict}:
            self._add_objects(values)

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        names = dict.fromkeys(name for one in objects for name in one)
        if len(self._fields.keys() | names) > MAX_FIELDS:
            self._only_json = True
            return
        for name in names:
            field = self._fields.setdefault(name, Inference(self._depth + 1))
            field.add([one.get(name) for one in objects])

    @property
    def type(self) -> DataType:
        kinds = {float if kind is decimal.Decimal else kind for kind in self._kinds}
        largest = max(self._highest, -self._lowest - 1)
        if self._only_json:
            return _JSON
        if kinds <= {str}:
            return DataType("string")
        if kinds == {bool}:
            return DataType("boolean")
        if kinds == {int} and largest < 2**63:
            return DataType("bigint")
        if kinds == {int} and largest + 1 < 10**MAX_PRECISION:
            return DataType("decimal", MAX_PRECISION, 0)
        if kinds <= {int, float} and largest < _EXACT_IN_A_DOUBLE:
            return DataType("double")
        if kinds == {list} and self._item:
            return DataType("array", element=self._item.type)
        if kinds == {dict}:
            with contextlib.suppress(InvalidInputError):
                check_schema(dict.fromkeys(self._fields, "json"))
                fields = tuple((name, field.type) for name, field in self._fields.items())
                return DataType("struct", fields=fields)
        return _JSON

    def schema(self) -> Schema:
        """The columns of the objects that it was given. Raises if they cannot make a table."""
        if self._only_json:
            raise InvalidInputError(f"its records have more than {MAX_FIELDS} different keys.")
        if not self._fields:
            raise InvalidInputError("it holds no JSON object with a key yet.")
        return check_schema({name: str(field.type) for name, field in self._fields.items()})


def schema_of(client: "BlockingJournalClient", table: Table) -> Schema:
    """The table's recorded schema, or else the one that fits all its records so far."""
    return inner(client).call(readable_framing, table).schema or {}


async def readable_framing(client: "JournalClient", table: Table) -> Framing:
    """The table's framing, with a schema even if none is recorded."""
    framing = table.framing()
    if framing.schema:
        return framing
    inference = Inference()
    try:
        if framing.content_type != JSON_LINES:
            raise InvalidInputError(f"{framing.content_type} does not name its columns.")
        for name in table.journal_names:
            await _scan(client, name, framing.uuid_key, inference)
        return framing._with_schema(inference.schema())
    except InvalidInputError as error:
        raise InvalidInputError(
            f"cannot work out the columns of {table.name!r}: {error} Add a schema to its spec."
        ) from None


async def _scan(client: "JournalClient", name: str, uuid_key: str, inference: Inference) -> None:
    """Lines that are not objects are passed over here; reading the table reports them."""
    tail = b""
    async for chunk in client.read(name, skip_gaps=True):
        *lines, tail = (tail + chunk.data).split(b"\n")
        objects = []
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(value := loads(line), dict):
                    value.pop(uuid_key, None)
                    objects.append(value)
        inference.add(objects)
