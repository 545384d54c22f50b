"""Puts writers' keys and headers into their frames."""

from typing import Any

from newsreel.formats.envelope import to_json
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import JSON_LINES, Framing
from newsreel.formats.headers import pairs_of

_MAX_CACHED_KEYS = 1 << 16
_MAX_CACHED_BYTES = 256


class Encloser:
    """For one framing. Threads may share it."""

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._enclose = framing._enclose
        self._sealed: dict[str | int, bytes] = {}

    def enclose(self, frame: bytes, key: Any, headers: Any = None, ts: int | None = None) -> bytes:
        """Where the frame has no place for them, a key is left out and headers are refused."""
        # Other types are left out because True and 1, for one, are equal but come back apart.
        if headers is None and ts is None and (type(key) is str or type(key) is int):
            if (sealed := self._sealed.get(key)) is None:
                sealed = self._framing._seal(to_json(key))
                if len(sealed) <= _MAX_CACHED_BYTES and len(self._sealed) < _MAX_CACHED_KEYS:
                    self._sealed[key] = sealed
            return self._enclose(frame, sealed) or frame
        pairs = () if headers is None else pairs_of(headers)
        if not (envelope := to_json(key, pairs, ts)):
            return frame
        if (whole := self._enclose(frame, self._framing._seal(envelope))) is None and pairs:
            raise self._no_place(frame)
        return whole or frame

    def _no_place(self, frame: bytes) -> RecordError:
        if self._framing.content_type == JSON_LINES:
            return RecordError(
                f"only a JSON object can hold headers, and {frame.strip()[:40]!r} is not one. "
                'Wrap the value, as in {"value": ...}.'
            )
        return RecordError(
            f"records of {self._framing.content_type} have no place for headers. Put them in the "
            "value, or use a built-in framing."
        )
