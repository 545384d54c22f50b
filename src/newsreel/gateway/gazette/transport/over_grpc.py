"""Carries a service's calls over gRPC: messages with a length before them, and a last status."""

import asyncio
import enum
import functools
import logging
import re
import struct
import urllib.parse
from collections.abc import Hashable
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from newsreel.formats.errors import RecordError
from newsreel.gateway import upload
from newsreel.gateway.gazette.transport.calls import MAX_MESSAGE_BYTES, Service
from newsreel.gateway.gazette.transport.http2 import Connection, Stream
from newsreel.model import errors

log = logging.getLogger(__name__)


class Code(enum.IntEnum):
    """Those of gRPC's status codes that we send."""

    OK = 0
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


# The first class that fits decides. Clients retry UNAVAILABLE, so it never hides a doubt.
_CODES: dict[type[errors.NewsreelError], Code] = {
    errors.UnauthenticatedError: Code.UNAUTHENTICATED,
    errors.ForbiddenError: Code.UNAUTHENTICATED,
    errors.LimitExceededError: Code.RESOURCE_EXHAUSTED,
    RecordError: Code.INVALID_ARGUMENT,
    errors.GapError: Code.DATA_LOSS,
    errors.UnavailableError: Code.UNAVAILABLE,
    errors.ClosedError: Code.UNAVAILABLE,
    errors.NewsreelError: Code.UNKNOWN,
}
# Whether a message is compressed, and its size.
_PREFIX = struct.Struct(">?I")
_CONTENT_TYPES = ("application/grpc", "application/grpc+proto")
_TIMEOUT = re.compile(r"([0-9]{1,18})([HMSmun])")
_TIMEOUT_UNITS = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
# A status's message is percent-encoded, but for these.
_PLAIN = "".join(map(chr, range(32, 127))).replace("%", "")


def code_for(error: errors.NewsreelError) -> Code:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


class _StatusError(Exception):
    """A call that is wrong as gRPC, or that ran out of time."""

    def __init__(self, code: Code, message: str, http_status: int = 200) -> None:
        super().__init__(message)
        self.code = code
        self.http_status = http_status


class GrpcTransport:
    def __init__(self, service: Service) -> None:
        self._methods = {
            f"/{service.descriptor.full_name}/{method.name}": (
                service.methods[method.name],
                GetMessageClass(method.input_type),
            )
            for method in service.descriptor.methods
        }
        self._connections: set[Connection] = set()

    def protocol(self) -> asyncio.Protocol:
        return Connection(functools.partial(self._serve, set()), self._connections)

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))

    async def _serve(self, told: set[Hashable], stream: Stream) -> None:
        call = _GrpcCall(stream, told)
        try:
            await self._run(call, stream)
        except _StatusError as error:
            await call.finish(error.code, str(error), error.http_status)
        except errors.NewsreelError as error:
            await call.finish(code_for(error), errors.shortened(error))
        except Exception:
            log.exception("Unexpected error")
            await call.finish(Code.UNKNOWN, "Internal Server Error")
        else:
            await call.finish(Code.OK)

    async def _run(self, call: "_GrpcCall", stream: Stream) -> None:
        headers = stream.headers
        if headers.get(":method") != "POST":
            raise _StatusError(Code.UNKNOWN, "a gRPC call is a POST.", 405)
        if headers.get("content-type") not in _CONTENT_TYPES:
            raise _StatusError(Code.UNKNOWN, "send 'content-type: application/grpc'.", 415)
        if headers.get("te") != "trailers":
            raise _StatusError(Code.UNKNOWN, "send 'te: trailers'.", 400)
        if (found := self._methods.get(headers.get(":path", ""))) is None:
            raise _StatusError(Code.UNIMPLEMENTED, "Method not found")
        method, call.request_type = found
        deadline = asyncio.timeout(_seconds(headers.get("grpc-timeout")))
        try:
            async with deadline:
                await method(call)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise _StatusError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from None


def _seconds(timeout: str | None) -> float | None:
    if timeout is None:
        return None
    if (match := _TIMEOUT.fullmatch(timeout)) is None:
        raise _StatusError(Code.UNKNOWN, "write grpc-timeout as a number and a unit, as in 30S.")
    return int(match[1]) * _TIMEOUT_UNITS[match[2]]


class _GrpcCall:
    """See `Call`. `told` holds what all calls of its connection have asked about."""

    request_type: Any

    def __init__(self, stream: Stream, told: set[Hashable]) -> None:
        self.authorization = stream.headers.get("authorization")
        self._stream = stream
        self._told = told
        self._began = False

    async def send(self, response: Any) -> None:
        if not self._began:
            await self._stream.send_headers(_opening(200))
            self._began = True
        data = response.SerializeToString()
        await self._stream.send_data(_PREFIX.pack(False, len(data)) + data)

    async def finish(self, code: Code, message: str = "", http_status: int = 200) -> None:
        trailers = {} if self._began else _opening(http_status)
        trailers["grpc-status"] = str(code.value)
        if message:
            trailers["grpc-message"] = urllib.parse.quote(
                message, safe=_PLAIN, errors="backslashreplace"
            )
        await self._stream.send_headers(trailers, end=True)
        if code is not Code.OK:
            self._stream.refuse_rest()

    def is_news(self, fact: Hashable) -> bool:
        known = fact in self._told
        self._told.add(fact)
        return not known

    async def receive(self) -> Any:
        try:
            async with asyncio.timeout(upload.IDLE_SECONDS):
                data = await self._next_message()
        except TimeoutError:
            raise errors.InvalidInputError(
                f"the call sent nothing for {upload.IDLE_SECONDS:g} s, and was dropped."
            ) from None
        try:
            return None if data is None else self.request_type.FromString(data)
        except DecodeError as error:
            raise errors.InvalidInputError(f"the request is malformed: {error}") from None

    async def _next_message(self) -> bytes | None:
        if not (prefix := await self._stream.read(_PREFIX.size)):
            return None
        if len(prefix) == _PREFIX.size:
            compressed, size = _PREFIX.unpack(prefix)
            if compressed:
                raise _StatusError(Code.UNIMPLEMENTED, "send messages uncompressed.")
            if size > MAX_MESSAGE_BYTES:
                raise errors.LimitExceededError(
                    f"a message holds at most {MAX_MESSAGE_BYTES:,} bytes. Send smaller ones."
                )
            if len(data := await self._stream.read(size)) == size:
                return data
        raise errors.InvalidInputError("the call ended in the middle of a message.")


def _opening(http_status: int) -> dict[str, str]:
    return {":status": str(http_status), "content-type": "application/grpc+proto"}
