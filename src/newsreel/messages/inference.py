"""A schema for JSON records that came without one, such as those that `curl` appended."""

import codecs
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from newsreel.client.blocking import inner
from newsreel.client.tables import Table
from newsreel.formats.envelope import from_json
from newsreel.formats.framing import JSON_LINES, MAX_RECORD_BYTES, PARSE_ERRORS
from newsreel.formats.json.inference import SchemaInference, with_marked_not_finite
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import Schema
from newsreel.model.table import ENVELOPE_KEY
from newsreel.model.values import Chunk

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient
    from newsreel.client.journals import JournalClient

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class InferredSchema:
    """The `schema` that fits all of a table's records that it was shown."""

    def __init__(self, table: str, uuid_key: str) -> None:
        self.schema: Schema = {}
        self._table = table
        self._uuid_key = uuid_key
        self._inference = SchemaInference()
        # For each journal, where the bytes that it has seen end, and their unfinished line.
        self._seen: dict[str, tuple[int, bytes]] = {}

    def add(self, journal: str, chunk: Chunk) -> bool:
        """Say whether `schema` changed. Bytes that it has seen cost nothing."""
        before = self.schema
        with _blaming(self._table):
            if self._scan(journal, chunk):
                self.schema = self._inference.schema()
        return self.schema != before

    async def add_all(self, client: "JournalClient", journals: Sequence[str]) -> None:
        with _blaming(self._table):
            for name in journals:
                async for chunk in client.read(name, skip_gaps=True):
                    self._scan(name, chunk)
            self.schema = self._inference.schema()

    def _scan(self, journal: str, chunk: Chunk) -> bool:
        """Lines that are not objects are passed over here; reading the table reports them."""
        end, tail = self._seen.get(journal, (0, b""))
        if chunk.end <= end:
            return False
        data = chunk.data if chunk.offset > end else tail + chunk.data[end - chunk.offset :]
        *lines, tail = data.split(b"\n")
        self._seen[journal] = chunk.end, tail if len(tail) <= MAX_RECORD_BYTES else b""
        objects = list(filter(None, map(_object_of, lines)))
        for one in objects:
            one.pop(self._uuid_key, None)
            if ENVELOPE_KEY in one:
                # One that is no envelope was stored as data by release 0.1.0.
                with contextlib.suppress(*PARSE_ERRORS):
                    from_json(bytes(one[ENVELOPE_KEY]))
                    del one[ENVELOPE_KEY]
        self._inference.add(objects)
        return any(objects)


def schema_of(client: "BlockingJournalClient", table: Table) -> Schema:
    """The table's recorded schema, or else the one that fits all its records so far."""
    inferred = inner(client).call(infer_if_needed, table)
    return inferred.schema if inferred else table.framing().schema or {}


async def infer_if_needed(client: "JournalClient", table: Table) -> InferredSchema | None:
    """None if the table has a recorded schema."""
    framing = table.framing()
    if framing.schema:
        return None
    if framing.content_type != JSON_LINES:
        with _blaming(table.name):
            raise InvalidInputError(f"{framing.content_type} does not name its columns.")
    inferred = InferredSchema(table.name, framing.uuid_key)
    await inferred.add_all(client, table.journal_names)
    return inferred


@contextlib.contextmanager
def _blaming(table: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(
            f"cannot work out the columns of {table!r}: {error} Add a schema to its spec."
        ) from None


def _object_of(line: bytes) -> dict[str, msgspec.Raw] | None:
    try:
        line.decode()  # Raw values are not checked for that.
        try:
            return _decode_object(line)
        except msgspec.DecodeError:
            # Readers pass over a BOM, and take a bare NaN for a number that only a double holds.
            return _decode_object(with_marked_not_finite(line.removeprefix(codecs.BOM_UTF8)))
    except PARSE_ERRORS:
        return None
