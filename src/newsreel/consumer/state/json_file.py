"""State as one JSON document."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from newsreel.consumer.recovery.errors import StateError
from newsreel.consumer.recovery.records import Change, Resize, Write
from newsreel.consumer.state.base import ShardStore, Store, StoreContext
from newsreel.consumer.state.logged import LoggedState

FILE = "state.json"
MAX_BYTES = 64 << 20
_BLOCK_BYTES = 16 << 10
_NOT_ENCODABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)


@dataclasses.dataclass(frozen=True)
class JSONFile(Store):
    """`shard.db` is a dict of JSON values. Each commit encodes all of it, so keep it small."""

    def attach(self, context: StoreContext) -> ShardStore:
        """One shard's state."""
        return _JSONShard(context)


class _JSONShard(LoggedState):
    kind = "JSONFile"
    db: dict[str, Any]

    def open_files(self) -> None:
        path = self.folder / FILE
        self._text = path.read_bytes() if path.exists() else b""
        self.db = self._committed()
        self._copy = self._committed()

    def begin(self) -> None:
        pass

    def changes(self) -> Iterator[Change]:
        old, new = self._text, self._encode()
        self._text = new
        if len(new) != len(old):
            yield Resize(FILE, len(new))
        for at in range(0, len(new), _BLOCK_BYTES):
            if (block := new[at : at + _BLOCK_BYTES]) != old[at : at + _BLOCK_BYTES]:
                yield Write(FILE, at, block)

    def sizes(self) -> Mapping[str, int]:
        return {FILE: len(self._text)}

    def content(self, file: str, offset: int, size: int) -> bytes:
        return self._text[offset : offset + size]

    def rollback(self) -> None:
        # A new dict, since the application may hold on to the old one's parts.
        self.db = self._committed()

    @contextlib.contextmanager
    def read(self) -> Iterator[dict[str, Any]]:
        try:
            yield self._copy
        finally:
            if not _encodes_as(self._copy, self._text):
                self._copy = self._committed()
                raise StateError("a query wrote to the state, which was undone. Only read.")

    def close_files(self) -> None:
        pass

    def _committed(self) -> dict[str, Any]:
        return msgspec.json.decode(self._text or b"{}")  # type: ignore[no-any-return]

    def _encode(self) -> bytes:
        try:
            text = msgspec.json.encode(self.db)
        except _NOT_ENCODABLE as error:
            raise _not_json(str(error)) from error
        if len(text) > MAX_BYTES:
            raise StateError(
                f"a JSONFile of {len(text)} bytes is over the limit of {MAX_BYTES}. "
                "Keep less, or use SQLite or RocksDB."
            )
        if text != self._text:
            # Otherwise the key 1 would work until a failover turned it into "1".
            self._copy = msgspec.json.decode(text)
            if self._copy != self.db:
                raise _not_json(_first_difference(self.db, self._copy, "shard.db"))
        return text


def _encodes_as(value: object, text: bytes) -> bool:
    try:
        return msgspec.json.encode(value) == text
    except _NOT_ENCODABLE:
        return False


def _not_json(why: str) -> StateError:
    return StateError(
        f"the state would not be the same after a recovery: {why}. A JSONFile holds dicts with "
        "text keys, lists, text, finite numbers, booleans and None."
    )


def _first_difference(value: Any, copy: Any, path: str) -> str:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if isinstance(value, dict) and key not in copy:
                return f"{path} has the key {key!r:.80}, which is not text"
            if value[key] != copy[key]:
                return _first_difference(value[key], copy[key], f"{path}[{key!r:.80}]")
    return f"{path} is {value!r:.80}, which would come back as {copy!r:.80}"
