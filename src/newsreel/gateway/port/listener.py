"""One port for every protocol: a connection's first bytes say which it speaks."""

import asyncio
import contextlib
import contextvars
import errno
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import cast

from newsreel.gateway.port import probes, refusals
from newsreel.gateway.port.owners import user_at_other_end
from newsreel.gateway.port.strangers import Stranger
from newsreel.model.errors import InvalidInputError
from newsreel.wire.auth.watched import Watched
from newsreel.wire.frames import MAGIC

ProtocolFactory = Callable[[], asyncio.Protocol]

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 10_000
# To finish a TLS handshake, and again to say which protocol it is.
GREETING_SECONDS = 10.0
# For HTTP and gRPC. A native connection has limits of its own.
IDLE_SECONDS = 60.0

_TLS_HANDSHAKE = b"\x16"
_BACKLOG = 1024
_MAX_REFUSALS_AT_ONCE = 256
_REFUSAL_SECONDS = 1.0
_ACCEPT_PAUSE_SECONDS = 0.1


def bind(host: str, port: int) -> socket.socket:
    """Take the port, without accepting yet: until the broker is ready, callers are refused."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, _, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener


class IdleClock:
    """How long a connection has had no admitted request under way, whatever its protocol."""

    def __init__(self) -> None:
        self._requests = 0
        self._idle_since = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._requests else time.monotonic() - self._idle_since

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._idle_since = time.monotonic()


# The port sets it before it makes a transport, whose callbacks and their tasks all inherit it.
idle_clock: contextvars.ContextVar[IdleClock] = contextvars.ContextVar("idle_clock")


class Port:
    """With `tls` it serves nothing in the clear but `readiness`, for probes with no certificate.

    While `is_private`, that is also all that it serves to the machine's other users.
    """

    def __init__(
        self,
        *,
        http: ProtocolFactory,
        grpc: ProtocolFactory | None = None,
        native: ProtocolFactory | None = None,
        tls: Watched[ssl.SSLContext] | None = None,
        readiness: probes.Readiness = lambda: probes.IS_READY,
        is_private: Callable[[], bool] = lambda: False,
        max_connections: int = MAX_CONNECTIONS,
    ) -> None:
        self.refused = 0
        self._http = http
        self._grpc = grpc or http
        self._native = native
        self._tls = tls
        self._readiness = readiness
        self._is_private = is_private
        self._max_connections = max_connections
        self._arriving: set[asyncio.Task[None]] = set()
        self._refusing: set[asyncio.Task[None]] = set()
        self._open: set[asyncio.Transport] = set()
        self._listener: socket.socket | None = None

    @property
    def connections(self) -> int:
        return len(self._open) + len(self._arriving)

    async def open(self, listener: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        host, port = listener.getsockname()[:2]
        try:
            listener.listen(_BACKLOG)
        except OSError as error:
            raise _cannot_listen(host, port, error) from None
        listener.setblocking(False)
        self._listener = listener
        self._resume()

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self._loop.remove_reader(listener.fileno())
            listener.close()
        for task in self._arriving | self._refusing:
            task.cancel()
        for transport in list(self._open):
            transport.close()

    def _resume(self) -> None:
        if self._listener is not None:
            self._loop.add_reader(self._listener.fileno(), self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            caller, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.debug("Cannot accept a connection: %s", error)
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._resume)
            return
        full = self.connections >= self._max_connections
        self.refused += full
        stranger = None
        if self._is_private() and (user := user_at_other_end(caller)) != os.geteuid():
            stranger = Stranger(user, self._readiness())
        tasks = self._refusing if full or stranger else self._arriving
        if tasks is self._refusing and len(tasks) >= _MAX_REFUSALS_AT_ONCE:
            caller.close()
            return
        task = self._loop.create_task(self._receive(caller, full, stranger))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    async def _receive(self, caller: socket.socket, full: bool, stranger: Stranger | None) -> None:
        with caller, contextlib.suppress(OSError):
            caller.setblocking(False)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # So that a caller whose machine vanished does not keep its place for ever.
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            async with asyncio.timeout(_REFUSAL_SECONDS if full else GREETING_SECONDS):
                start = await self._peek(caller)
                if start.startswith(_TLS_HANDSHAKE) and (full or self._tls is None):
                    await self._turn_away(caller, refusals.TLS_ALERT)
                elif full:
                    await self._turn_away(caller, refusals.full(start, self._max_connections))
                elif self._tls is not None and not start.startswith(_TLS_HANDSHAKE):
                    await self._turn_away(caller, refusals.in_the_clear(start, self._readiness()))
                elif start and stranger:
                    transport = await self._hand_over(caller, stranger)
                    try:
                        await stranger.left.wait()
                    finally:
                        transport.abort()
                elif start:
                    idle_clock.set(IdleClock())
                    await self._hand_over(caller, _Visit(self))

    async def _hand_over(
        self, caller: socket.socket, protocol: asyncio.Protocol
    ) -> asyncio.Transport:
        transport, _ = await self._loop.connect_accepted_socket(
            lambda: protocol,
            socket.socket(fileno=caller.detach()),
            ssl=self._tls.get() if self._tls else None,
        )
        return transport

    async def _peek(self, caller: socket.socket) -> bytes:
        """The first bytes, which are left in the socket for a TLS handshake to read."""
        readable = asyncio.Event()
        self._loop.add_reader(caller.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(caller.fileno())
        return caller.recv(64, socket.MSG_PEEK)

    async def _turn_away(self, caller: socket.socket, answer: bytes) -> None:
        caller.send(answer)
        caller.shutdown(socket.SHUT_WR)
        # Closing with its request unread would reset the connection, and lose the answer.
        async with asyncio.timeout(_REFUSAL_SECONDS):
            while await self._peek(caller):
                caller.recv(1 << 16)

    def _choose(self, start: bytes) -> ProtocolFactory | None:
        if start[0] == MAGIC[0] and self._native is not None:
            return self._native
        if start.startswith(refusals.HTTP2):
            return self._grpc
        return None if refusals.HTTP2.startswith(start) else self._http


class _Visit(asyncio.Protocol):
    """Finds a connection's protocol, and then stands in for it, to see the connection end."""

    def __init__(self, port: Port) -> None:
        self._open = port._open
        self._choose = port._choose
        self._native = port._native
        self._start = b""
        self._inner = asyncio.Protocol()
        self._idle_clock = idle_clock.get()
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open.add(self._transport)
        self._timer = self._loop.call_later(GREETING_SECONDS, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self._start += data
        if (factory := self._choose(self._start)) is None:
            return
        self._timer.cancel()
        if factory is not self._native:
            self._close_if_idle()
        self._inner, start, self._start = factory(), self._start, b""
        # From here on the transport calls the protocol itself, once it is told to look again.
        self.data_received = self._inner.data_received  # type: ignore[method-assign]
        self._transport.set_protocol(self)
        self._inner.connection_made(self._transport)
        self._inner.data_received(start)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._open.discard(self._transport)
        self._inner.connection_lost(exc)

    def _close_if_idle(self) -> None:
        if (left := IDLE_SECONDS - self._idle_clock.idle_seconds) > 0:
            self._timer = self._loop.call_later(left, self._close_if_idle)
        else:
            # Closing waits for the other end to read what is buffered, which it may never do.
            self._timer = self._loop.call_later(IDLE_SECONDS, self._transport.abort)
            self._transport.close()


def _cannot_listen(host: str, port: int, error: OSError) -> InvalidInputError:
    if error.errno == errno.EADDRINUSE:
        return InvalidInputError(
            f"port {port} on {host} is in use. Stop what is listening there, "
            "or choose another port with --listen."
        )
    reason = error.strerror or os.strerror(error.errno or 0)
    return InvalidInputError(
        f"cannot listen on {host}, port {port}: {reason}. "
        "Give --listen an address of this machine, and a port that you may use."
    )
