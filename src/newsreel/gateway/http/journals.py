"""Journals over plain HTTP, as Gazette serves them: PUT appends, GET reads."""

import contextlib
import email.utils
import functools
import logging
import re
import urllib.parse
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import HttpVersion11, hdrs, web

from newsreel.broker.scheduling import in_turns
from newsreel.formats.lines import LineMender, mender_for
from newsreel.gateway.client import DoorClient
from newsreel.gateway.doors import Doors
from newsreel.gateway.gazette.journals.reading import fragment_at, readable_head
from newsreel.gateway.gazette.routes import route_of, route_token
from newsreel.gateway.gazette.statuses import journal_name, status_for
from newsreel.gateway.http.replies import (
    INERT,
    RefusedError,
    as_boolean,
    check_parameters,
    error_response,
    invite_body,
    receive_piece,
)
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.port import probes
from newsreel.gateway.upload import Upload, uploading
from newsreel.model import errors
from newsreel.model.epoch import PRUNED
from newsreel.model.fragment import LAST_OFFSET, Fragment, fragment_path
from newsreel.model.values import Chunk, Location
from newsreel.wire.auth.tokens import Capability

log = logging.getLogger(__name__)

_CLOSE_ERROR = "X-Close-Error"
_RENAMED_BYTES = 4 << 10


def make_http_server(doors: Doors, *, readiness: probes.Readiness) -> HttpServer:
    """A broker's: every path that no route takes is a journal."""
    return HttpServer(doors, readiness=readiness, fallback=functools.partial(_serve_journal, doors))


async def _serve_journal(doors: Doors, request: web.BaseRequest) -> web.StreamResponse:
    if request.method not in (hdrs.METH_GET, hdrs.METH_HEAD, hdrs.METH_PUT):
        message = "append with PUT (curl -X PUT), and read with GET."
        raise RefusedError(405, message, {"Allow": "GET, HEAD, PUT"})
    if request.path == "/":
        raise RefusedError(404, "this is a newsreel broker. A journal is at /ITS/NAME.")
    exchange = _Exchange(doors, request, journal_name(request.path.removeprefix("/")))
    try:
        await (exchange.append() if request.method == hdrs.METH_PUT else exchange.read())
    except errors.NewsreelError as error:
        if not exchange.response.prepared:
            # Scripts that were written for Gazette look for its status in the body.
            status = status_for(error)
            refusal = error_response(error, f"{status}: " if status else "")
            refusal.headers.update(exchange.route_headers)
            return refusal
        await exchange.break_off(error)
    except ConnectionError:
        pass
    return exchange.response


class _Exchange:
    def __init__(self, doors: Doors, request: web.BaseRequest, name: str) -> None:
        self.response = web.StreamResponse(headers=INERT)
        self.route_headers: dict[str, str] = {}
        self._doors = doors
        self._request = request
        self._name = name
        self._authorization = request.headers.get(hdrs.AUTHORIZATION)

    async def append(self) -> None:
        request = self._request
        async with uploading(self._doors, self._authorization) as upload:
            _check_upload(request)
            self._doors.staging.check_size(request.content_length or 0)
            # First, so that a misspelt name does not cost the upload.
            await self._locate(upload.client)
            await invite_body(request)
            await _receive_body(request, upload, mender_for(self._doors.table_of(self._name)))
            commit = await upload.commit(self._name)
        headers = {
            "X-Commit-Begin": str(commit.begin),
            "X-Commit-End": str(commit.end),
            "X-Commit-SHA1-Sum": upload.sha1,
            "X-Write-Head": str(commit.end),
        }
        self.response = web.Response(status=204, headers=headers | self.route_headers)

    async def read(self) -> None:
        async with self._doors.enter(self._authorization, Capability.READ) as (_, client):
            name, (offset, block) = self._name, _read_parameters(self._request)
            location = await self._locate(client)
            if not location.readable:
                raise errors.NotAllowedError(
                    f"{name!r} is write-only. Change `flags` in its spec to read it."
                )
            try:
                await self._read_from(client, location, offset, block)
            except errors.GapError as gap:
                if offset or gap.reason != PRUNED or self.response.prepared:
                    raise
                await self._read_from(client, location, gap.end, block)

    async def _read_from(
        self, client: DoorClient, location: Location, offset: int, block: bool
    ) -> None:
        name = self._name
        offset, head, doubt = await self._start(client, offset, block)
        end = None if block or doubt else head
        async with contextlib.aclosing(client.read(name, offset, end=end, follow=block)) as rest:
            first = Chunk(offset, b"")
            if offset < head:
                # Whatever stops a read at its start should decide the status.
                first = await anext(rest)
                fragment = await fragment_at(client, name, offset, head)
                self.response.headers.update(_fragment_headers(fragment, location))
            self._describe(offset, head, end)
            if self._request.method == hdrs.METH_GET:
                await self._send(first, rest)

    async def break_off(self, error: errors.NewsreelError) -> None:
        """The status is gone. Unless the client reads trailers, only a torn body tells it."""
        request = self._request
        log.info("a read of %r ended early: %s", self._name, error)
        if "trailers" in request.headers.get(hdrs.TE, "").lower() and self._has_trailer:
            cause = "offset jump" if isinstance(error, errors.GapError) else status_for(error)
            with contextlib.suppress(ConnectionError):
                await self._end(cause or "broker terminated RPC")
        elif request.transport is not None:
            request.transport.close()

    async def _locate(self, client: DoorClient) -> Location:
        location = await client.locate(self._name)
        route = route_of(location)
        if route.members:
            self.route_headers["X-Route-Token"] = route_token(route)
        if route.primary >= 0:
            path = urllib.parse.quote(self._name, safe="/=+")
            self.route_headers["Location"] = f"{route.members[route.primary].url}/{path}"
        return location

    async def _start(
        self, client: DoorClient, offset: int, block: bool
    ) -> tuple[int, int, errors.HeadUnknownError | None]:
        """Where to read from, the head, and any doubt that the journal ends there."""
        name = self._name
        offset = offset or (await client.journal(name)).first
        head, doubt = await readable_head(client, name)
        if doubt is not None and not 0 <= offset < head:
            raise doubt
        offset = head if offset == -1 else offset
        if offset >= head and not block:
            raise errors.OffsetNotAvailableError(
                f"{name!r} has nothing at offset {offset} yet: it ends at {head}. "
                "Add block=true to wait.",
                head=head,
            )
        return offset, head, doubt

    @property
    def _has_trailer(self) -> bool:
        return self._request.version >= HttpVersion11 and self._request.method == hdrs.METH_GET

    def _describe(self, offset: int, head: int, end: int | None) -> None:
        response = self.response
        response.set_status(206)
        response.content_type = "application/octet-stream"
        response.headers["Content-Range"] = f"bytes {offset}-{LAST_OFFSET}/{LAST_OFFSET}"
        response.headers["X-Write-Head"] = str(head)
        response.headers.update(self.route_headers)
        if self._has_trailer:
            response.headers[hdrs.TRAILER] = _CLOSE_ERROR
        elif end is not None:
            response.content_length = end - offset

    async def _send(self, first: Chunk, rest: AsyncIterator[Chunk]) -> None:
        await self.response.prepare(self._request)
        await self.response.write(first.data)
        async for chunk in rest:
            await self.response.write(chunk.data)
        if self._has_trailer:
            await self._end("OFFSET_NOT_YET_AVAILABLE")

    async def _end(self, cause: str) -> None:
        # aiohttp writes no trailers, so the last chunk goes past its framing.
        writer: Any = self._request.writer
        writer.chunked = False
        await writer.write(f"0\r\n{_CLOSE_ERROR}: {cause}\r\n\r\n".encode())


async def _receive_body(request: web.BaseRequest, upload: Upload, lines: LineMender | None) -> None:
    while piece := await receive_piece(request, " Nothing was appended."):
        if lines is None:
            await upload.add(piece)
        elif not lines.renames:
            await upload.add(lines.feed(piece))
        else:
            async for at in in_turns(range(0, len(piece), _RENAMED_BYTES)):
                await upload.add(lines.feed(piece[at : at + _RENAMED_BYTES]))
    if lines is not None:
        await upload.add(lines.finish())


def _fragment_headers(fragment: Fragment, location: Location) -> dict[str, str]:
    if not fragment.stored:
        # A fragment has no sum until it is stored.
        path = fragment_path("", "", fragment.begin, fragment.end, "0" * 40, location.codec)
        return {"X-Fragment-Name": path.rpartition("/")[2]}
    headers = {
        "X-Fragment-Name": urllib.parse.quote(fragment.path.rpartition("/")[2]),
        "X-Fragment-Last-Modified": email.utils.formatdate(fragment.mod_time, usegmt=True),
    }
    return headers | ({"X-Fragment-Location": fragment.url} if fragment.url else {})


def _check_upload(request: web.BaseRequest) -> None:
    check_parameters(request, ())
    if request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower() != "identity":
        raise RefusedError(415, "a body is appended as it is. Send it with no Content-Encoding.")
    if hdrs.CONTENT_RANGE in request.headers:
        raise RefusedError(400, "an append is whole, and cannot be resumed. Omit Content-Range.")


def _read_parameters(request: web.BaseRequest) -> tuple[int, bool]:
    check_parameters(request, ("offset", "block"))
    if hdrs.RANGE in request.headers:
        raise errors.InvalidInputError("a Range header is not supported. Ask with ?offset=N.")
    offset, block = request.query.get("offset", "0"), request.query.get("block", "false")
    if not re.fullmatch(r"-1|[0-9]{1,19}", offset) or int(offset) > LAST_OFFSET:
        raise errors.InvalidInputError(
            f"offset {offset!r} is neither a byte offset nor -1, which means the head."
        )
    return int(offset), as_boolean("block", block)
