"""A schema for JSON records that came without one, such as those that `curl` appended."""

import codecs
from typing import TYPE_CHECKING

import msgspec

from newsreel.client.blocking import inner
from newsreel.client.tables import Table
from newsreel.formats.framing import JSON_LINES, PARSE_ERRORS, Framing
from newsreel.formats.json.inference import BARE_NOT_FINITE, SchemaInference
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import Schema

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient
    from newsreel.client.journals import JournalClient

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def schema_of(client: "BlockingJournalClient", table: Table) -> Schema:
    """The table's recorded schema, or else the one that fits all its records so far."""
    return inner(client).call(readable_framing, table).schema or {}


async def readable_framing(client: "JournalClient", table: Table) -> Framing:
    """The table's framing, with a schema even if none is recorded."""
    framing = table.framing()
    if framing.schema:
        return framing
    inference = SchemaInference()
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


async def _scan(
    client: "JournalClient", name: str, uuid_key: str, inference: SchemaInference
) -> None:
    """Lines that are not objects are passed over here; reading the table reports them."""
    tail = b""
    async for chunk in client.read(name, skip_gaps=True):
        *lines, tail = (tail + chunk.data).split(b"\n")
        objects = list(filter(None, map(_object_of, lines)))
        for one in objects:
            one.pop(uuid_key, None)
        inference.add(objects)


def _object_of(line: bytes) -> dict[str, msgspec.Raw] | None:
    try:
        line.decode()  # Raw values are not checked for that.
        try:
            return _decode_object(line)
        except msgspec.DecodeError:
            # Readers pass over a BOM, and take a bare NaN for a number that only a double holds.
            line = BARE_NOT_FINITE.sub(lambda word: word[1] or b"0e0", line)
            return _decode_object(line.removeprefix(codecs.BOM_UTF8))
    except PARSE_ERRORS:
        return None
