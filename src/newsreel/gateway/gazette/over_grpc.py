"""Carries a service's calls over gRPC. All that leans on grpclib's insides is here."""

import asyncio
import contextlib
import functools
import logging
import struct
import weakref
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, cast

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpclib import const
from grpclib.config import Configuration
from grpclib.exceptions import GRPCError
from grpclib.protocol import H2Protocol
from grpclib.server import Server, Stream
from h2.settings import SettingCodes

from newsreel.broker.scheduling import turns
from newsreel.gateway import upload
from newsreel.gateway.gazette.calls import MAX_MESSAGE_BYTES, Call, Service
from newsreel.model import errors
from newsreel.wire.intake import Intake

# Each journal that a client follows is a call. HTTP/2's usual limit would stall the 101st.
MAX_CALLS_PER_CONNECTION = 16384

# One stalled append must not use up the window that its connection's other calls share.
_WINDOWS = Configuration(http2_connection_window_size=8 << 20, http2_stream_window_size=512 << 10)
_CARDINALITIES = {tuple(one.value): one for one in const.Cardinality}
# h2 goes through all of a connection's calls for each new one.
_FRAMES_PER_TURN = 16
_PREFACE_BYTES, _FRAME_HEADER_BYTES, _FRAME_LENGTH_BYTES = 24, 9, 3
_PREFIX = struct.Struct(">?I")
# The first class that fits decides. Clients retry UNAVAILABLE, so it never hides a doubt.
_CODES: dict[type[errors.NewsreelError], const.Status] = {
    errors.UnauthenticatedError: const.Status.UNAUTHENTICATED,
    errors.ForbiddenError: const.Status.UNAUTHENTICATED,
    errors.LimitExceededError: const.Status.RESOURCE_EXHAUSTED,
    errors.GapError: const.Status.DATA_LOSS,
    errors.UnavailableError: const.Status.UNAVAILABLE,
    errors.ClosedError: const.Status.UNAVAILABLE,
    errors.NewsreelError: const.Status.UNKNOWN,
}
# What each connection has been told.
_told: weakref.WeakKeyDictionary[object, set[Hashable]] = weakref.WeakKeyDictionary()

# It notes every call that a client cancels, which is how all tails end.
logging.getLogger("grpclib").setLevel(logging.WARNING)


def code_for(error: errors.NewsreelError) -> const.Status:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


class GrpcTransport:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._server = Server([self], config=_WINDOWS)
        self._connections: set[_Connection] = set()

    def __mapping__(self) -> dict[str, const.Handler]:
        descriptor = self._service.descriptor
        return {
            f"/{descriptor.full_name}/{method.name}": const.Handler(
                functools.partial(_serve, self._service.methods[method.name]),
                _CARDINALITIES[method.client_streaming, method.server_streaming],
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for method in descriptor.methods
        }

    def protocol(self) -> asyncio.Protocol:
        return _Connection(self._server._protocol_factory(), self._connections)

    async def close(self) -> None:
        closing = list(self._connections)
        for connection in closing:
            connection.close()
        for connection in closing:
            handler: Any = connection.handler
            await handler.wait_closed()


class FrameCutter:
    """Cuts what a client sends wherever an HTTP/2 frame ends, so that frames can be counted."""

    def __init__(self) -> None:
        self._held = b""
        self._frame_left = _PREFACE_BYTES

    def cut(self, data: bytes) -> list[bytes]:
        data, pieces, at = self._held + data, [], 0
        while len(data) - at >= (1 if self._frame_left else _FRAME_LENGTH_BYTES):
            size = self._frame_left or (
                _FRAME_HEADER_BYTES + int.from_bytes(data[at : at + _FRAME_LENGTH_BYTES])
            )
            pieces.append(piece := data[at : at + size])
            self._frame_left = size - len(piece)
            at += len(piece)
        self._held = data[at:]
        return pieces


class _Connection(H2Protocol):
    def __init__(self, plain: H2Protocol, open_ones: set["_Connection"]) -> None:
        super().__init__(plain.handler, plain.config, plain.h2_config)
        self._open_ones = open_ones
        self._cutter = FrameCutter()
        self._intake: Intake[bytes]
        self._transport: asyncio.Transport
        self._end_at_once: Callable[..., None]
        handler: Any = self.handler
        handler.accept = functools.partial(self._accept, handler, handler.accept)

    def _accept(
        self, handler: Any, accept: Any, stream: Any, headers: Any, release: Callable[[], None]
    ) -> None:
        """grpclib never frees a call that is cancelled before it starts, nor its flow window."""
        accept(stream, headers, release)
        handler._tasks[stream].add_done_callback(
            lambda _: release() if stream.id in self.processor.streams else None
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._open_ones.add(self)
        self._transport = cast(asyncio.Transport, transport)
        self._intake = Intake(self._transport, self._feed, _FRAMES_PER_TURN)
        processor: Any = self.processor
        self._end_at_once, processor.close = processor.close, self._end_in_turns
        limit = SettingCodes.MAX_CONCURRENT_STREAMS
        self.connection._connection.update_settings({limit: MAX_CALLS_PER_CONNECTION})
        # h2 would end the connection at the 101st call of a client that has not heard this yet.
        self.connection._connection.local_settings._settings[limit][0] = MAX_CALLS_PER_CONNECTION
        self.connection.flush()

    def data_received(self, data: bytes) -> None:
        self._intake.add(self._cutter.cut(data))

    def _feed(self, frames: list[bytes]) -> None:
        super().data_received(b"".join(frames))

    def connection_lost(self, exc: BaseException | None) -> None:
        self._open_ones.discard(self)
        super().connection_lost(exc)

    def close(self) -> None:
        if not self.connection.is_closing():
            # This tells the client which of its calls were never seen, and are safe to repeat.
            self.connection._connection.close_connection()
            self.connection.flush()
        self._end_at_once()

    def _end_in_turns(self, reason: str = "Connection closed") -> None:
        """grpclib would end all calls in one turn. Those that must wait can send nothing."""
        connection: Any = self.connection
        handler: Any = self.handler
        self._transport.close()
        connection.pause_writing()
        connection.flush = lambda: None
        for task in handler._tasks.values():
            turns().wake(task.cancel)
        turns().wake(functools.partial(self._end_at_once, reason))


async def _serve(method: Callable[[Call], Awaitable[None]], stream: Stream[Any, Any]) -> None:
    try:
        await method(_GrpcCall(stream))
    except errors.NewsreelError as error:
        message = errors.shortened(error).encode(errors="backslashreplace").decode()
        raise GRPCError(code_for(error), message) from None


class _GrpcCall:
    def __init__(self, stream: Stream[Any, Any]) -> None:
        token = stream.metadata and stream.metadata.get("authorization")
        self.authorization = token if isinstance(token, str) else None
        self._stream = stream

    async def send(self, response: Any) -> None:
        await self._stream.send_message(response)

    def is_news(self, fact: Hashable) -> bool:
        told = _told.setdefault(self._stream._stream.connection, set())
        known = fact in told
        told.add(fact)
        return not known

    async def receive(self) -> Any:
        """grpclib's own would take a message of any size, and log a trace for a malformed one."""
        try:
            async with asyncio.timeout(upload.IDLE_SECONDS):
                data = await self._next_message()
        except TimeoutError:
            raise errors.InvalidInputError(
                f"the call sent nothing for {upload.IDLE_SECONDS:g} s, and was dropped."
            ) from None
        try:
            return None if data is None else self._stream._recv_type.FromString(data)
        except DecodeError as error:
            raise errors.InvalidInputError(f"the request is malformed: {error}") from None

    async def _next_message(self) -> bytes | None:
        source = self._stream._stream
        # grpclib asserts that a stream does not end within a read.
        with contextlib.suppress(AssertionError):
            if not (prefix := await source.recv_data(_PREFIX.size)):
                return None
            compressed, size = _PREFIX.unpack(prefix)
            if compressed:
                raise GRPCError(const.Status.UNIMPLEMENTED, "send messages uncompressed.")
            if size > MAX_MESSAGE_BYTES:
                raise errors.LimitExceededError(
                    f"a message holds at most {MAX_MESSAGE_BYTES:,} bytes. Send smaller ones."
                )
            if len(data := await source.recv_data(size)) == size:
                return data
        raise errors.InvalidInputError("the call ended in the middle of a message.")
