"""`journals append` when it works on records instead of bytes."""

import os
from collections.abc import Iterator
from typing import IO, Any

from newsreel.formats import uuids
from newsreel.formats.errors import BadRecordError, RecordError
from newsreel.formats.framing import CSV, JSON_LINES, Framing, Unreadable, strict_reader
from newsreel.messages.blocking import Publisher
from newsreel.messages.subscribe.assembler import Assembler
from newsreel.messages.subscribe.blocks import Message, MessageBlocks
from newsreel.model.values import Chunk

_READ_BYTES = 256 << 10


def publish_all(
    publisher: Publisher, source: IO[bytes], framing: Framing, key: str | None, atomic: bool
) -> int:
    """Publish each record as it arrives, so that the input may be endless. Returns their number."""
    count = 0
    try:
        for message in _records(source, framing):
            given = message.key if key is None else _key(message.value, key)
            publisher.publish(message.value, given, message.headers or None)
            count += 1
    except RecordError as error:
        publisher.flush()
        kept = "Nothing was" if atomic or not count else f"The {count:,} before it were"
        reason = error.reason + "." if isinstance(error, BadRecordError) else error
        raise RecordError(
            f"record {count + 1:,} of the input: {reason} {kept} published."
        ) from None
    return count


def _records(source: IO[bytes], framing: Framing) -> Iterator[Message]:
    assembler = Assembler(MessageBlocks("the input", strict_reader(framing), None), 0)
    for chunk in _chunks(source, framing):
        block = assembler.add(chunk)
        for index, message in enumerate(block.items):
            if isinstance(message.value, Unreadable):
                raise RecordError(f"{message.value.reason.rstrip('.')}.")
            if block.stamps and block.stamps.flags[index] != uuids.OUTSIDE_TXN:
                raise RecordError(
                    "it is part of a transaction, which may have been rolled back. "
                    "Copy a journal with `journals read --records`."
                )
            yield message


def _chunks(source: IO[bytes], framing: Framing) -> Iterator[Chunk | None]:
    chunk = Chunk(0, b"")
    while data := os.read(source.fileno(), _READ_BYTES):
        yield (chunk := Chunk(chunk.end, data))
    if framing.content_type in (JSON_LINES, CSV) and chunk.data[-1:] not in b"\n":
        yield Chunk(chunk.end, b"\n")  # Editors often leave the last line open.
    yield None


def _key(value: Any, key: str) -> Any:
    if isinstance(value, list) and key.isdecimal() and 1 <= int(key) <= len(value):
        found = value[int(key) - 1]
    elif isinstance(value, dict) and key in value:
        found = value[key]
    else:
        has = f" It has {', '.join(list(value)[:20]):.300}." if isinstance(value, dict) else ""
        raise RecordError(f"it has no field {key!r} to be its key.{has if value else ''}")
    if isinstance(found, dict):
        raise RecordError(f"its field {key!r} is an object, which cannot be a key.")
    # A null key goes where it does in an Arrow column, not to a random journal.
    return "" if found is None else found
