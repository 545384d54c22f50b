"""The records of an Avro file, with the repeated keys of maps that fastavro would pass over."""

import io
import itertools
from collections.abc import Iterator
from typing import IO, Any

import fastavro

from newsreel.formats.json.repeats import first_repeat
from newsreel.model.errors import InvalidInputError

# No field of a file's own can have this name.
_KEY = "map key"


class AvroRecords:
    def __init__(self, file: IO[bytes]) -> None:
        self._blocks: Any = fastavro.block_reader(file)
        self.schema: Any = self._blocks.writer_schema
        self._pair_names = (f"newsreel.Pair{number}" for number in itertools.count())
        self._has_maps = self.has_binary_uuids = False
        self._paired = self._with_pairs(self.schema)

    def __iter__(self) -> Iterator[tuple[Any, str | None]]:
        """Each with a key that one of its maps has twice."""
        paired = fastavro.parse_schema(self._paired) if self._has_maps else None
        for block in self._blocks:
            if paired is None:
                yield from zip(block, itertools.repeat(None))
                continue
            again = io.BytesIO(block.bytes_.getvalue())
            for record in block:
                yield record, _repeat(fastavro.schemaless_reader(again, paired))

    def _with_pairs(self, schema: Any) -> Any:
        """A map is encoded as an array of its keys and values is."""
        if isinstance(schema, list):
            return list(map(self._with_pairs, schema))
        if isinstance(schema, str):
            return schema
        if schema["type"] == "map":
            self._has_maps = True
            value = self._with_pairs(schema["values"])
            fields = [{"name": _KEY, "type": "string"}, {"name": "value", "type": value}]
            pair = {"type": "record", "name": next(self._pair_names), "fields": fields}
            return {"type": "array", "items": pair}
        if schema["type"] == "array":
            return {"type": "array", "items": self._with_pairs(schema["items"])}
        if "fields" not in schema:
            is_uuid = schema.get("logicalType") == "uuid"
            self.has_binary_uuids |= is_uuid and schema["type"] != "string"
            return schema
        if (name := first_repeat([one["name"] for one in schema["fields"]])) is not None:
            raise InvalidInputError(f"a record of its schema has two fields {name!r}. Rename one.")
        fields = [
            {"name": f["name"], "type": self._with_pairs(f["type"])} for f in schema["fields"]
        ]
        return {"type": "record", "name": schema["name"], "fields": fields}


def _repeat(value: Any) -> str | None:
    if not isinstance(value, dict | list):
        return None
    items = value.values() if isinstance(value, dict) else value
    keys = [one[_KEY] for one in value if isinstance(one, dict) and _KEY in one]
    found = itertools.chain([first_repeat(keys)], map(_repeat, items))
    return next((key for key in found if key is not None), None)
