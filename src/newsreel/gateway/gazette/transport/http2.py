"""The serving end of an HTTP/2 connection: `h2` on the loop, with a task for each stream."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from newsreel.broker.scheduling import Signal, turns
from newsreel.wire.intake import Intake

log = logging.getLogger(__name__)

# Each journal that a client follows is a stream. HTTP/2's usual limit would stall the 101st.
MAX_STREAMS = 16384
# One stalled append must not use up the window that its connection's other streams share.
CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES = 8 << 20, 512 << 10
# A client that hangs with streams open gives up its place.
PING_EVERY_SECONDS, PING_TIMEOUT_SECONDS = 7200.0, 20.0

# h2 goes through all of a connection's streams for each new one.
_FRAMES_PER_TURN = 16
_PREFACE_BYTES, _FRAME_HEADER_BYTES, _FRAME_LENGTH_BYTES = 24, 9, 3
# With these checks, one stream's odd header would end the whole connection.
_CONFIG = H2Configuration(
    client_side=False,
    header_encoding="latin-1",
    validate_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
)
_SETTINGS = {
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    SettingCodes.MAX_HEADER_LIST_SIZE: H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE,
    SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
}


class Stream:
    """One request and its response. The client may send more only as this is read."""

    def __init__(self, connection: "Connection", id: int, headers: Mapping[str, str]) -> None:
        self.id = id
        self.headers = headers
        self.changed = Signal()
        self.is_reset = False
        self._connection = connection
        self._received = bytearray()
        # So many of the last bytes received still take up the client's window.
        self._unacknowledged = 0
        self._request_ended = False

    async def read(self, size: int) -> bytes:
        """Fewer than `size` bytes mean that the request has ended."""
        while True:
            self.acknowledge(beyond=max(0, len(self._received) - size))
            if len(self._received) >= size or self._request_ended:
                data = bytes(memoryview(self._received)[:size])
                del self._received[:size]
                return data
            await self.changed.wait()

    async def send_headers(self, headers: Mapping[str, str], *, end: bool = False) -> None:
        connection = self._connection
        while not connection.may_send(self):
            await connection.wait_for_room(self)
        connection.h2.send_headers(self.id, list(headers.items()), end_stream=end)
        connection.flush()

    async def send_data(self, data: bytes) -> None:
        connection, h2, sent = self._connection, self._connection.h2, 0
        while sent < len(data):
            if connection.may_send(self) and (room := h2.local_flow_control_window(self.id)) > 0:
                piece = data[sent : sent + min(room, h2.max_outbound_frame_size)]
                h2.send_data(self.id, piece)
                connection.flush()
                sent += len(piece)
            else:
                await connection.wait_for_room(self)

    def refuse_rest(self) -> None:
        """Once the response has ended, tell the client to send no more of its request."""
        if not self._request_ended:
            self._connection.h2.reset_stream(self.id)
            self._connection.flush()

    def acknowledge(self, beyond: int = 0) -> None:
        """Give the client back the window of all but the last `beyond` bytes received."""
        if self._unacknowledged > beyond:
            self._connection.acknowledge(self.id, self._unacknowledged - beyond)
            self._unacknowledged = beyond

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._unacknowledged += len(data)
        self.changed.fire()

    def end_received(self) -> None:
        self._request_ended = True
        self.changed.fire()


class Connection(asyncio.Protocol):
    """Runs `serve` for each stream, and cancels it if the client resets the stream or leaves.

    It is in `open_ones` for as long as it is connected.
    """

    def __init__(
        self, serve: Callable[[Stream], Coroutine[Any, Any, None]], open_ones: set["Connection"]
    ) -> None:
        self.h2 = H2Connection(_CONFIG)
        # Set before the greeting, these also hold for a client that has not heard them yet.
        self.h2.local_settings = Settings(client=False, initial_values=_SETTINGS)
        self._serve = serve
        self._open_ones = open_ones
        self._cutter = FrameCutter()
        self._streams: dict[int, tuple[Stream, asyncio.Task[None]]] = {}
        self._waiting_for_room: dict[int, Stream] = {}
        self._paused = False
        self._ended = False
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._intake: Intake[bytes] = Intake(self._transport, self._feed, _FRAMES_PER_TURN)
        self._timer = self._loop.call_later(PING_EVERY_SECONDS, self._ping)
        self._open_ones.add(self)
        self.h2.initiate_connection()
        more = CONNECTION_WINDOW_BYTES - self.h2.inbound_flow_control_window
        self.h2.increment_flow_control_window(more)
        self.flush()

    def data_received(self, data: bytes) -> None:
        self._intake.add(self._cutter.cut(data))

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._wake_senders()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_ones.discard(self)
        self._end()

    async def close(self) -> None:
        if not self._ended:
            # This tells the client which of its streams were never seen, and are safe to repeat.
            self.h2.close_connection()
            self._end()
        if self._streams:
            await asyncio.wait([task for _, task in self._streams.values()])

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)

    def acknowledge(self, stream_id: int, size: int) -> None:
        if size and not self._ended:
            self.h2.acknowledge_received_data(size, stream_id)
            self.flush()

    def may_send(self, stream: Stream) -> bool:
        if stream.is_reset or self._ended:
            raise asyncio.CancelledError
        return not self._paused

    async def wait_for_room(self, stream: Stream) -> None:
        self._waiting_for_room[stream.id] = stream
        try:
            await stream.changed.wait()
        finally:
            del self._waiting_for_room[stream.id]

    def _wake_senders(self) -> None:
        for stream in self._waiting_for_room.values():
            stream.changed.fire()

    def _feed(self, frames: list[bytes]) -> None:
        if self._ended:
            return
        try:
            happened = self.h2.receive_data(b"".join(frames))
        except ProtocolError as error:
            log.debug("Closing a connection that broke the rules of HTTP/2: %r", error)
            self._end()
            return
        for event in happened:
            self._handle(event)
        self.flush()

    def _handle(self, event: events.Event) -> None:
        stream, task = self._streams.get(getattr(event, "stream_id", 0), (None, None))
        match event:
            case events.RequestReceived() if not self._ended:
                self._begin(event)
            case events.DataReceived() if stream:
                stream.data_received(event.data)
                self.acknowledge(stream.id, event.flow_controlled_length - len(event.data))
            case events.DataReceived():
                self.acknowledge(event.stream_id, event.flow_controlled_length)
            case events.StreamEnded() if stream:
                stream.end_received()
            case events.StreamReset() if stream and task:
                stream.is_reset = True
                task.cancel()
            case events.WindowUpdated() if stream:
                stream.changed.fire()
            case events.WindowUpdated(stream_id=0) | events.RemoteSettingsChanged():
                self._wake_senders()
            case events.PingAckReceived() if not self._ended:
                self._timer.cancel()
                self._timer = self._loop.call_later(PING_EVERY_SECONDS, self._ping)
            case events.ConnectionTerminated():
                self._end()

    def _begin(self, request: events.RequestReceived) -> None:
        # Of a header that is repeated, the first counts.
        headers = cast(dict[str, str], dict(reversed(request.headers)))
        stream = Stream(self, request.stream_id, headers)
        task = self._loop.create_task(self._serve(stream))
        self._streams[stream.id] = stream, task
        # A task that is cancelled before it starts runs none of its own code.
        task.add_done_callback(lambda _: self._streams.pop(stream.id)[0].acknowledge())

    def _ping(self) -> None:
        self.h2.ping(bytes(8))
        self.flush()
        self._timer = self._loop.call_later(PING_TIMEOUT_SECONDS, self._transport.abort)

    def _end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._timer.cancel()
        self.flush()
        self._transport.close()
        # Thousands that end in one turn would hold up every other connection.
        for _, task in self._streams.values():
            turns().wake(task.cancel)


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
