"""The calling end of a connection, used by clients and by brokers towards their peers."""

import asyncio
import contextlib
import itertools
import os
import re
import ssl
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec

from newsreel.model.errors import (
    ClosedError,
    InvalidInputError,
    NewsreelError,
    ProtocolError,
    UnauthenticatedError,
    UnavailableError,
    rebuild_error,
)
from newsreel.wire import messages as wire
from newsreel.wire.addresses import uses_tls
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import check_token_size
from newsreel.wire.errors import InDoubtError
from newsreel.wire.frames import PREAMBLE, FrameReader, FrameWriter, encode_frame
from newsreel.wire.intake import Intake

T = TypeVar("T")
# Takes each answer to a call: a message, or the error that ends the call.
Listener = Callable[[Any], None]
# How a broker of any release refuses a kind of message that it does not know.
_UNKNOWN_TAG = re.compile(r"Invalid value \d+ - at `\$\[0\]`")

CONNECT_SECONDS = 2.0
TLS_CONNECT_SECONDS = 4.0
_TICK_SECONDS = 0.5
# Ticks, not seconds: a stall of our own loop must not count against the broker.
_PING_AFTER_TICKS = 2
_DEAD_AFTER_TICKS = 7
_DECODER = msgspec.msgpack.Decoder(wire.FromBroker)


class Bearer:
    """A caller's tokens, and whether a refusal of one is worth another try."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.was_accepted = False

    @property
    def may_recover(self) -> bool:
        # A new token may be a little late. One that never worked is a mistake to report at once.
        return self.was_accepted and self.credentials._renews


class Link(asyncio.Protocol):
    """Carries any number of calls at once, and notices a broker that has gone silent."""

    def __init__(
        self, url: str, bearer: Bearer, on_notice: Callable[["Link", Any], None] | None
    ) -> None:
        self.url = url
        self._bearer = bearer
        self._token = ""
        self._renewing = False
        self._lapsed = False
        self.error: NewsreelError | None = None
        self.new_id = itertools.count(1).__next__
        # A broker ends a connection that stages more appends at once.
        self.stages = asyncio.Semaphore(wire.MAX_STAGED_APPENDS_PER_CONNECTION)
        self._on_notice = on_notice
        self._loop = asyncio.get_running_loop()
        self._reader = FrameReader(_DECODER)
        self._listeners: dict[int, Listener] = {}
        self._greeted = asyncio.Event()
        self._silent_ticks = 0
        self._heard = False
        self._timer: asyncio.TimerHandle | None = None
        self._transport: asyncio.Transport
        self._writer: FrameWriter
        self._intake: Intake[Any]

    @classmethod
    async def connect(
        cls,
        url: str,
        bearer: Bearer | None = None,
        on_notice: Callable[["Link", Any], None] | None = None,
    ) -> "Link":
        """`on_notice` takes messages that answer no call, and last the error that ends the link."""
        link = cls(url, bearer or Bearer(Credentials()), on_notice)
        try:
            async with asyncio.timeout(TLS_CONNECT_SECONDS if uses_tls(url) else CONNECT_SECONDS):
                await link._bearer.credentials._dial(url, link)
                await link._greeted.wait()
            if link.error is None:
                await link._authorize()
        except ssl.SSLCertVerificationError as error:
            raise InvalidInputError(
                f"the certificate of {url} is not trusted: {error.verify_message.rstrip('.')}. "
                "Name its authority with --tls-ca-file, and use a host name that it lists."
            ) from None
        except OSError as error:
            link.close(InDoubtError(_reason(error)))
        except NewsreelError as error:
            link.close(error)
        except BaseException:
            link.close()
            raise
        if isinstance(link.error, InDoubtError):
            tls = " If it is, check that it has TLS, and whether it needs a --tls-cert-file."
            raise UnavailableError(
                f"cannot reach the broker at {url} ({link.error}). Check the address, and that "
                f"`newsreel serve` is running.{tls if uses_tls(url) else ''}"
            )
        if link.error is not None:
            raise link.error
        return link

    async def refresh(self) -> None:
        """Make sure that the broker goes by the newest token. Raises if it has none that works."""
        if self._lapsed:
            await self._authorize()
        else:
            self._renew()

    async def _authorize(self) -> None:
        if token := self._bearer.credentials.bearer():
            check_token_size(token)
            self._token = token
            await self.call(wire.Authorize(0, token), type(None))
            self._bearer.was_accepted, self._lapsed = True, False

    def _renew(self) -> None:
        """The last token stays in force at the broker until it accepts another."""
        if self._renewing or not self._bearer.credentials._renews:
            return
        token = self._token
        with contextlib.suppress(Exception):  # It is reported once the last token is refused.
            check_token_size(newest := self._bearer.credentials.bearer())
            token = newest

        def answered(answer: Any) -> None:
            self._renewing, self._lapsed = False, was_lapsed
            if isinstance(answer, wire.Result):
                self._token, self._lapsed = token, False

        if token != self._token:
            self._renewing, was_lapsed = True, self._lapsed
            self.start(wire.Authorize(0, token), answered)

    def was_heard(self) -> bool:
        """Whether the broker has sent anything since this was last asked."""
        heard, self._heard = self._heard, False
        return heard

    def send(self, message: wire.Message) -> None:
        self.send_frame(encode_frame(message))

    def send_frame(self, frame: bytearray) -> None:
        if self.error is None:
            self._writer.write(frame)

    def start(self, call: wire.Call, listener: Listener) -> None:
        """Send a call, and give it its id."""
        call.id = self.new_id()
        if self.error is not None:
            self._loop.call_soon(listener, UnavailableError(str(self.error)))
            return
        self._writer.write(encode_frame(call))
        self._listeners[call.id] = listener

    def cancel(self, call_id: int) -> None:
        if self._listeners.pop(call_id, None) is not None:
            self.send(wire.Cancel(call_id))

    async def call(self, call: wire.Call, result_type: type[T]) -> T:
        return msgspec.msgpack.decode((await self.answer(call)).value, type=result_type)

    async def answer(self, call: wire.Call) -> Any:
        """The message that answers a call."""
        answered: asyncio.Future[Any] = self._loop.create_future()
        self.start(call, lambda answer: None if answered.done() else answered.set_result(answer))
        try:
            answer = await answered
        finally:
            self.cancel(call.id)
        if isinstance(answer, NewsreelError):
            raise answer
        return answer

    def close(self, error: NewsreelError | None = None) -> None:
        if self.error is not None:
            return
        self.error = error or ClosedError("the client was closed. Connect again to go on.")
        self._greeted.set()
        if self._timer is not None:
            self._timer.cancel()
            self._writer.flush()
            self._transport.abort()
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(self.error)
        if self._on_notice is not None:
            self._on_notice(self, self.error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(PREAMBLE)
        self._writer = FrameWriter(self._transport)
        self._intake = Intake(self._transport, self._deliver)
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(InDoubtError(f"the connection to the broker at {self.url} was lost"))

    def data_received(self, data: bytes) -> None:
        self._silent_ticks, self._heard = 0, True
        try:
            messages = self._reader.feed(data)
        except ProtocolError as error:
            self.close(ProtocolError(f"{self.url}: {error}"))
            return
        if not self._greeted.is_set() and self._reader.greeted:
            self._greeted.set()
        self._intake.add(messages)

    def _deliver(self, messages: list[Any]) -> None:
        self._silent_ticks = 0
        for message in messages:
            kind = type(message)
            if kind is wire.Appended or kind is wire.Result:
                listener = self._listeners.pop(message.id, None)
            elif kind is wire.Data:
                listener = self._listeners.get(message.id)
            elif kind is wire.Failure:
                call_id = message.id
                message = rebuild_error(message.error, message.message, message.fields)
                if isinstance(message, UnauthenticatedError):
                    self._lapsed = True
                    vars(message)["transient"] = self._bearer.may_recover
                elif isinstance(message, ProtocolError) and _UNKNOWN_TAG.search(str(message)):
                    message = ProtocolError(
                        f"the broker at {self.url} is of an older release, which does not know "
                        "this request. Upgrade every broker before its clients."
                    )
                listener = self._listeners.pop(call_id, None) if call_id else self.close
            else:
                if kind is not wire.Pong and self._on_notice is not None:
                    self._on_notice(self, message)
                continue
            if listener is not None:
                listener(message)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        if self._token:
            self._renew()
        if not self._listeners and self._on_notice is None:
            self._silent_ticks = 0
            return
        self._silent_ticks += 1
        if self._silent_ticks == _PING_AFTER_TICKS:
            self.send(wire.Ping())
        elif self._silent_ticks >= _DEAD_AFTER_TICKS:
            self.close(InDoubtError(f"the broker at {self.url} stopped answering"))


class LinkPool:
    """One link per broker, made when first needed and again after it breaks."""

    def __init__(
        self, credentials: Credentials, on_notice: Callable[[Link, Any], None] | None = None
    ) -> None:
        self._bearer = Bearer(credentials)
        self._on_notice = on_notice
        self._links: dict[str, Link] = {}
        self._connecting: dict[str, asyncio.Task[Link | NewsreelError]] = {}
        self.closed = False

    async def get(self, url: str) -> Link:
        if self.closed:
            raise ClosedError("the client was closed. Connect again to go on.")
        link = self._links.get(url)
        if link is not None and link.error is None:
            await link.refresh()
            return link
        if url not in self._connecting:
            self._connecting[url] = asyncio.create_task(self._connect(url))
        outcome = await asyncio.shield(self._connecting[url])
        if isinstance(outcome, NewsreelError):
            raise outcome
        return outcome

    async def close(self) -> None:
        self.closed = True
        await asyncio.gather(*self._connecting.values())
        for link in self._links.values():
            link.close()
        # Transports release their sockets on the loop's next turn.
        await asyncio.sleep(0)

    async def _connect(self, url: str) -> Link | NewsreelError:
        self._links = {known: link for known, link in self._links.items() if link.error is None}
        try:
            link = self._links[url] = await Link.connect(url, self._bearer, self._on_notice)
        except NewsreelError as error:
            return error
        finally:
            del self._connecting[url]
        return link


def _reason(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    known = error.errno is not None and error.errno > 0
    return os.strerror(error.errno or 0) if known else str(error) or "no answer"
