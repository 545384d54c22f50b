"""Framing. Each side sends a preamble, then messages, each after its length as a uint32."""

import asyncio
import struct
from typing import Any

import msgspec

from newsreel.model.errors import LimitExceededError, ProtocolError
from newsreel.wire.messages import Data, Message

VERSION = 1
# No HTTP request or TLS record starts with this byte, so one port can serve all three.
MAGIC = b"\x89NRL"
# The line ends make an HTTP server answer at once, rather than wait for more.
PREAMBLE = MAGIC + struct.pack("<I", VERSION) + b"\r\n\r\n"
MAX_FRAME_BYTES = 8 << 20

# Past this, another copy of the bytes costs more than another system call.
_JOINED_BYTES = 64 << 10

_LENGTH = struct.Struct("<I")
_EMPTY_BYTES, _LONG_BYTES = b"\xc4\x00", struct.Struct(">BI")
_encode_into = msgspec.msgpack.Encoder().encode_into


def encode_frame(message: Message) -> bytearray:
    frame = bytearray(4)
    _encode_into(message, frame, 4)
    size = len(frame) - 4
    if size > MAX_FRAME_BYTES:
        raise LimitExceededError(
            f"this request takes {size} bytes and the limit is {MAX_FRAME_BYTES}. Split it."
        )
    _LENGTH.pack_into(frame, 0, size)
    return frame


class FrameWriter:
    """Sends a loop turn's first frame at once, and those after it together when the turn ends."""

    __slots__ = ("_call_soon", "_later", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        # None until something was sent in this turn.
        self._later: bytearray | None = None

    def write_data(self, message: Data) -> None:
        """Large data that cannot change follows the start of its frame, without being copied."""
        data = memoryview(message.data)
        if not (data.readonly and _JOINED_BYTES < len(data) < MAX_FRAME_BYTES // 2):
            self.write(encode_frame(message))
            return
        start = encode_frame(Data(message.id, message.offset, b"")).removesuffix(2 * _EMPTY_BYTES)
        start += _LONG_BYTES.pack(0xC6, len(data))
        end = msgspec.msgpack.encode(message.times)
        _LENGTH.pack_into(start, 0, len(start) - _LENGTH.size + len(data) + len(end))
        self.write(start)
        self.write(data)
        self.write(end)
        self.flush()

    def write(self, frame: bytes | bytearray | memoryview) -> None:
        later = self._later
        if later is None:
            self._later = bytearray()
            self._call_soon(self._end_turn)
        elif len(later) + len(frame) <= _JOINED_BYTES:
            later += frame
            return
        else:
            self.flush()
        if not self._transport.is_closing():
            self._transport.write(frame)

    def flush(self) -> None:
        if later := self._later:
            self._later = bytearray()
            if not self._transport.is_closing():
                self._transport.write(later)

    def _end_turn(self) -> None:
        if self._later:
            self.flush()
        self._later = None


class FrameReader:
    """Turns the bytes of one connection, however they are cut, into messages."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        self.greeted = False
        self._decode = decoder.decode
        self._pieces: list[bytes | memoryview] = []
        self._missing = 0

    def feed(self, data: bytes) -> list[Any]:
        if self._pieces:
            # Joining only once the frame is whole keeps a large one from being copied often.
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._pieces)
            self._pieces.clear()
        position = 0
        if not self.greeted:
            _check_preamble(data[: len(PREAMBLE)])
            if len(data) < len(PREAMBLE):
                self._pieces.append(data)
                return []
            self.greeted = True
            position = len(PREAMBLE)
        messages = []
        view = memoryview(data)
        available = len(data)
        while position < available:
            end = position + 4
            if end <= available:
                [size] = _LENGTH.unpack_from(data, position)
                if size > MAX_FRAME_BYTES:
                    raise _too_large(size)
                end += size
            if end > available:
                # A view saves a copy, but keeps all of `data` for as long as the frame takes.
                mostly_unread = position < available // 2
                self._pieces.append(view[position:] if mostly_unread else data[position:])
                self._missing = end - available
                break
            try:
                messages.append(self._decode(view[position + 4 : end]))
            except (msgspec.DecodeError, RecursionError, ValueError) as error:
                raise ProtocolError(
                    f"received a malformed frame ({error}). "
                    f"Use a client of native protocol version {VERSION}, or HTTP."
                ) from None
            position = end
        return messages


def _too_large(size: int) -> ProtocolError:
    return ProtocolError(
        f"received a frame of {size} bytes and the limit is {MAX_FRAME_BYTES}. "
        "Send a large append in staged pieces, as newsreel's clients do."
    )


def _check_preamble(start: bytes) -> None:
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise ProtocolError(
            "the other end does not speak newsreel's protocol. Check the address and port."
        )
    if len(start) == len(PREAMBLE) and start != PREAMBLE:
        [version] = _LENGTH.unpack_from(start, len(MAGIC))
        raise ProtocolError(
            f"the other end speaks version {version} of the native protocol, and this one "
            f"version {VERSION}. Upgrade the older of the two."
        )
