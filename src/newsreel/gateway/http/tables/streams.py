"""The two forms in which rows are sent: JSON lines, and server-sent events."""

import abc
import asyncio
from collections.abc import Mapping

from aiohttp import HttpVersion11, web

from newsreel.gateway.http.replies import INERT, RefusedError
from newsreel.gateway.http.tables.answers import error_json, status_for
from newsreel.gateway.http.tables.origins import POSITION_HEADER
from newsreel.gateway.http.tables.parameters import EVENT_STREAM, Read
from newsreel.gateway.http.tables.positions import FINAL, TablePosition
from newsreel.model.errors import NewsreelError, shortened

# A caller that takes nothing for so long is cut off, since its read holds memory.
STALL_SECONDS = 300.0
_RETRY = b"retry: 1000\n"
# These may pass by themselves.
_PASSING = (502, 503)


class Stream(abc.ABC):
    """One answer. Only `row` may be called off the loop."""

    heartbeat: bytes
    _content_type: str

    def __init__(self, request: web.BaseRequest, read: Read, headers: Mapping[str, str]) -> None:
        # nginx would hold rows back without that header.
        self.response = web.StreamResponse(headers={**INERT, **headers, "X-Accel-Buffering": "no"})
        self.response.content_type = self._content_type
        self._request = request
        self._has_metadata = read.metadata

    @abc.abstractmethod
    async def begin(self, position: TablePosition) -> None: ...

    @abc.abstractmethod
    def row(self, text: bytes, position: TablePosition) -> bytes:
        """`position` is just after the row, whose JSON is `text`."""

    @abc.abstractmethod
    async def end(self, position: TablePosition) -> None: ...

    @abc.abstractmethod
    async def fail(self, error: NewsreelError, sent: bytes) -> None:
        """`sent` is the position after the last row. Raises the error if a status can tell it."""

    async def write(self, data: bytes | bytearray) -> None:
        """All of it is buffered before the wait, so whatever ends that leaves no row cut short."""
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self.response.write(data)
        except TimeoutError:
            if self._request.transport is not None:
                self._request.transport.abort()
            raise ConnectionError from None

    def _with_position(self, text: bytes, position: bytes) -> bytes:
        return b'%s,"position":"%s"}' % (text[:-1], position) if self._has_metadata else text


class Lines(Stream):
    # Every parser passes over it at the start of a line, which is not so of an empty line.
    heartbeat = b" "
    _content_type = "application/x-ndjson"

    def __init__(self, request: web.BaseRequest, read: Read, headers: Mapping[str, str]) -> None:
        if request.version < HttpVersion11:
            raise RefusedError(
                505,
                "HTTP/1.0 cannot tell a whole answer from one that broke off. Use HTTP/1.1: for "
                "nginx, set `proxy_http_version 1.1`.",
            )
        super().__init__(request, read, headers)

    async def begin(self, position: TablePosition) -> None:
        if self._has_metadata:
            self.response.headers[POSITION_HEADER] = bytes(position).decode()
        await self.response.prepare(self._request)

    def row(self, text: bytes, position: TablePosition) -> bytes:
        return (self._with_position(text, bytes(position)) if self._has_metadata else text) + b"\n"

    async def end(self, position: TablePosition) -> None:
        """The end of the body says it."""

    async def fail(self, error: NewsreelError, sent: bytes) -> None:
        if not self.response.prepared:
            raise error
        # Not JSON, so that no caller takes it for a row. And the body gets no end.
        line = f"{type(error).__name__}: {' '.join(shortened(error).split())}\n"
        await self.write(line.encode(errors="backslashreplace"))
        if self._request.transport is not None:
            self._request.transport.close()


class Events(Stream):
    heartbeat = b":\n\n"
    _content_type = EVENT_STREAM

    async def begin(self, position: TablePosition) -> None:
        """So that a stream which breaks before its first row resumes where it began."""
        await self.response.prepare(self._request)
        await self.write(_RETRY + _place(b"start", bytes(position)))

    def row(self, text: bytes, position: TablePosition) -> bytes:
        after = bytes(position)
        return b"id: %s\ndata: %s\n\n" % (after, self._with_position(text, after))

    async def end(self, position: TablePosition) -> None:
        await self.write(_place(b"end", bytes(position), FINAL.encode()))

    async def fail(self, error: NewsreelError, sent: bytes) -> None:
        """EventSource asks again after a stream ends, and never after a status but 200."""
        status = status_for(error)
        if not self.response.prepared:
            if status not in _PASSING:
                raise error
            await self.response.prepare(self._request)
        # A caller that has a new token may well ask again.
        is_final = status not in (*_PASSING, 401)
        last_id = b"id: %s%s\n" % (sent, FINAL.encode()) if is_final else b""
        await self.write(b"%sevent: error\n%sdata: %s\n\n" % (_RETRY, last_id, error_json(error)))


def _place(event: bytes, position: bytes, mark: bytes = b"") -> bytes:
    return b'event: %s\nid: %s%s\ndata: {"position":"%s"}\n\n' % (event, position, mark, position)
