"""`journals append` and `read` when they work on records instead of bytes."""

import contextlib
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from newsreel.formats import uuids
from newsreel.formats.envelope import spelled_headers, spelled_key
from newsreel.formats.errors import BadRecordError, RecordError
from newsreel.formats.framing import CSV, JSON_LINES, NOTHING, Framing, Unreadable, strict_reader
from newsreel.formats.json.values import dumps
from newsreel.messages.blocking import Publisher, Subscription
from newsreel.messages.position import Position
from newsreel.messages.subscribe.blocks import Message, MessageBlocks
from newsreel.messages.subscribe.cursor import Assembler
from newsreel.model.errors import (
    DiskError,
    InvalidInputError,
    NewerFormatError,
    NewsreelError,
)
from newsreel.model.values import Chunk

_READ_BYTES = 256 << 10
_SAVE_SECONDS = 1.0
_BATCHES_AT_ONCE = 8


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
            if message.value is not NOTHING:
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


def load_position(path: Path) -> Position | None:
    try:
        return Position.from_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (InvalidInputError, NewerFormatError) as error:
        raise type(error)(f"{path}: {error}", **vars(error)) from None


def lines(
    subscription: Subscription, follow: bool, with_offsets: bool, position_file: Path | None
) -> Generator[bytes]:
    """JSON lines. The saved position never passes lines that the caller has not written out."""
    saver = _Saver(position_file, subscription)
    try:
        while (batch := _next_batch(subscription, follow)) is not None:
            yield b"".join([_line(message, with_offsets) for message in batch])
            saver.advance()
        saver.advance()
    finally:
        saver.save()


def _next_batch(subscription: Subscription, follow: bool) -> list[Message] | None:
    """Small batches that are ready go together, since each position visits every producer."""
    batch = subscription.poll(_SAVE_SECONDS) if follow else next(subscription.batches(), None)
    # The subscription raises its error again at the next call, once these lines are out.
    with contextlib.suppress(NewsreelError):
        for _ in range(_BATCHES_AT_ONCE - 1):
            if not batch or not (more := subscription.poll(0)):
                break
            batch = batch + more
    return batch


def _line(message: Message, with_offsets: bool) -> bytes:
    if not with_offsets:
        return dumps(message.value) + b"\n"
    shown = msgspec.structs.asdict(message)
    key, headers = shown.pop("key"), shown.pop("headers")
    if key is not None:
        shown["key"] = spelled_key(key)
    if headers:
        shown["headers"] = spelled_headers(headers.items())
    return dumps(shown) + b"\n"


class _Saver:
    def __init__(self, path: Path | None, subscription: Subscription) -> None:
        self._path, self._subscription = path, subscription
        self._reached: Position | None = None
        self._saved: Position | None = None
        self._saved_at = float("-inf")
        # Saving at once finds an unwritable file before anything is printed.
        self.advance()

    def advance(self) -> None:
        if self._path is not None:
            self._reached = self._subscription.position()
            if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                self.save()

    def save(self) -> None:
        if self._path is None or self._reached is None or self._reached == self._saved:
            return
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(self._reached.to_json() + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)
        except OSError as error:
            raise DiskError(
                f"cannot save the position in {self._path}: {error.strerror}. Name another file."
            ) from None
        self._saved, self._saved_at = self._reached, time.monotonic()
