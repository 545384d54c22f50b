"""A request's rows, checked and encoded by one version of their table, each for its partition."""

import base64
import decimal
from collections.abc import Iterator
from typing import Any

from newsreel.formats import uuids
from newsreel.formats.envelope import NO_ENVELOPE, Envelope, from_object
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import JSON_LINES, PROTOBUF, Framing
from newsreel.formats.headers import Headers
from newsreel.formats.json.values import dumps
from newsreel.gateway.http.tables.bodies import (
    MAX_BODY_BYTES,
    Body,
    Row,
    RowScanner,
    Steps,
    refusal,
)
from newsreel.gateway.http.tables.parameters import Post
from newsreel.messages.publish.outbox import Piece
from newsreel.messages.publish.partitions import Partitions
from newsreel.messages.publish.reencoding import checked
from newsreel.model.errors import InvalidInputError, LimitExceededError
from newsreel.model.units import format_size

MAX_STORED_BYTES = 2 * MAX_BODY_BYTES
_PIECE_BYTES = 64 << 10
_ROWS_PER_STEP = 16
# What a read gives beside a row's value, key and headers. The broker decides these.
_PLACE = {"partition", "number", "time", "position"}
# A key is hashed with all its digits written out.
_MAX_KEY_EXPONENT = 400


class SpreadError(Exception):
    """The rows belong in several partitions, so one append cannot hold them."""


class Deal:
    """With a `producer`, the rows are a transaction's. Without, they must share a partition."""

    def __init__(
        self, body: Body, post: Post, partitions: Partitions, producer: uuids.Producer | None
    ) -> None:
        self.rows = 0
        self.is_done = False
        self.has_keys = False
        self._body = body
        self._post = post
        self._partitions = partitions
        self._producer = producer
        self._found = RowScanner(body, post.charset).rows()
        is_bare = post.key is None and not post.headers
        self._envelope = NO_ENVELOPE if is_bare else Envelope(post.key, Headers(post.headers))
        self._stored_bytes = 0
        self._frames: dict[str, list[bytearray]] = {}
        # Rows with no key stay together, and so in order.
        self._home = partitions.choose_any()

    def steps(self, max_bytes: int | None = None) -> Iterator[bool]:
        """Raises RecordError. It stops once it holds `max_bytes`, and a later call goes on."""
        for found in self._found:
            if isinstance(found, bool):
                yield found
            else:
                yield from self._add(found)
                if not self.rows % _ROWS_PER_STEP:
                    yield False
            if max_bytes and max(self._stored_bytes, self._body.bytes_read) > max_bytes:
                return
        self.is_done = True

    def take(self) -> Iterator[Piece]:
        """Each journal's frames in order. Their note says whether keys chose the journals."""
        for journal, pieces in self._frames.items():
            pieces.reverse()
            while pieces:
                yield journal, bytes(pieces.pop()), self.has_keys or None

    def _add(self, row: Row) -> Iterator[bool]:
        partitions, framing, value = self._partitions, self._home[1], None
        try:
            value, envelope = self._unwrapped(row.value)
            key = envelope.key
            is_chosen = key is not None or partitions.rule is not None
            value = _as_row(value, framing)
            journal, framing = partitions.choose(value, key) if is_chosen else self._home
            uuid = self._producer.next(uuids.CONTINUE_TXN) if self._producer else None
            if key is not None and partitions.rows_hold_keys:
                envelope = envelope._replace(key=None)
            frame = checked(framing, value, uuid, envelope)
        except InvalidInputError as error:
            column = yield from self._column_at_fault(value, framing, str(error))
            reason = partitions.explained(error) if isinstance(error, RecordError) else error
            raise refusal(str(reason), row.number, row.line, column) from None
        if journal not in self._frames:
            if self._frames and self._producer is None:
                raise SpreadError
            self._frames[journal] = [bytearray()]
        pieces = self._frames[journal]
        if len(pieces[-1]) >= _PIECE_BYTES:
            pieces.append(bytearray())
        pieces[-1] += frame
        self.rows, self.has_keys = row.number, self.has_keys or is_chosen
        self._stored_bytes += len(frame)
        if self._stored_bytes > MAX_STORED_BYTES:
            raise LimitExceededError(
                f"as the table stores them, these rows pass {format_size(MAX_STORED_BYTES)}. "
                "Split the request. Nothing was added."
            )

    def _unwrapped(self, given: Any) -> tuple[Any, Envelope]:
        if not self._post.metadata:
            return given, self._envelope
        if not isinstance(given, dict) or "value" not in given:
            raise RecordError('with metadata=true, a row is {"value": ..., "key": ...}.')
        if unknown := sorted(given.keys() - _PLACE - {"value", "key", "headers"}):
            raise RecordError(
                f"it has {unknown[0]!r:.80}, which is none of `value`, `key` and `headers`."
            )
        headers = given.get("headers") or []
        pairs = list(headers.items()) if isinstance(headers, dict) else headers
        try:
            envelope = from_object({"v": 1, "key": given.get("key"), "headers": pairs})
        except ValueError as error:
            raise RecordError(
                f"{str(error).rstrip('.')}. Give a key as text or an integer, and headers as an "
                "object of texts."
            ) from None
        _check_key(envelope.key)
        return given["value"], envelope

    def _column_at_fault(self, value: Any, framing: Framing, reason: str) -> Steps[str | None]:
        """The one that is refused by itself, in the same words. That holds for any framing."""
        for name, field in value.items() if isinstance(value, dict) else ():
            try:
                framing.encode({name: field})
            except RecordError as error:
                if str(error) == reason:
                    return str(name)
            yield False
        column: str | None = getattr(self._partitions.rule, "column", None)
        return column if column and repr(column) in reason else None


def _as_row(value: Any, framing: Framing) -> Any:
    if framing.content_type == PROTOBUF and not framing.schema:
        try:
            return base64.b64decode(value, validate=True)
        except (TypeError, ValueError):
            raise RecordError(
                "this table holds Protobuf messages, and has no schema. Send each as a string of "
                "base64, or give the table a schema."
            ) from None
    # Only an object can be in a transaction, and a request should not depend on being in none.
    if framing.content_type == JSON_LINES and not isinstance(value, dict):
        shown = "an array" if isinstance(value, list) else f"{dumps(value).decode():.40}"
        raise RecordError(f'a row is a JSON object, and not {shown}. Wrap it, as in {{"n": ...}}.')
    return value


def _check_key(key: Any) -> None:
    if isinstance(key, decimal.Decimal) and abs(key.adjusted()) > _MAX_KEY_EXPONENT:
        raise RecordError(f"its key {key!s:.80} has too many digits. Give it as text.")
    for part in key if isinstance(key, list | tuple) else ():
        _check_key(part)
