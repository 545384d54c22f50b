"""Calls to etcd's JSON gateway: TLS, logging in, and failing over between endpoints.

The gateway needs no generated stubs, and no library that a broker has not loaded already.
"""

import asyncio
import collections
import contextlib
import io
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import aiohttp
import msgspec

from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.cluster.keyspace.etcd.errors import (
    EndpointError,
    LoginDisabledError,
    LoginNeededError,
    explain_connection,
    explain_reply,
)
from newsreel.cluster.keyspace.etcd.messages import LoginReply, Streamed, parse
from newsreel.model.errors import ClosedError, UnavailableError
from newsreel.wire.auth.tls import client_contexts

T = TypeVar("T")

# A paused endpoint accepts connections and says nothing, and a lease cannot wait for a timeout.
# So after this long the next endpoint is asked as well, and the first to answer is kept.
_HEDGE_SECONDS = 0.4
_ROUNDS = 3
_CONNECT_SECONDS = 2.0
_ELECTION_POLL_SECONDS = 0.1
_MAX_CALLS_IN_FLIGHT = 32
_MAX_QUEUE_SECONDS = 30.0
_MAX_LINE_BYTES = 64 << 20


class Gateway:
    def __init__(self, config: EtcdConfig) -> None:
        self._config = config
        # The one that last answered comes first.
        self._endpoints = collections.deque(config.endpoints)
        self._streams: weakref.WeakSet[Stream[Any]] = weakref.WeakSet()
        self._token = ""
        self._logging_in = asyncio.Lock()
        self._slots = asyncio.Semaphore(_MAX_CALLS_IN_FLIGHT)
        files = (config.ca_file, config.cert_file, config.key_file)
        self._tls = (
            client_contexts(*(Path(file) if file else None for file in files))
            if any(endpoint.startswith("https:") for endpoint in config.endpoints)
            else None
        )
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            # A member that is cut off from its leader then refuses at once, instead of hanging.
            headers={"Grpc-Metadata-Hasleader": "true"},
        )

    async def close(self) -> None:
        # Closing the session alone would leave their readers waiting for ever.
        for stream in self._streams:
            stream.abort("the keyspace was closed")
        await self._session.close()

    async def call(self, path: str, request: object, reply: type[T], *, once: bool = False) -> T:
        """With `once`, the request is never repeated after etcd may have applied it."""
        token = self._token
        try:
            return await self._call(path, request, reply, token, once)
        except LoginNeededError:
            if not self._config.user:
                raise
        await self._log_in(expired=token)
        return await self._call(path, request, reply, self._token, once)

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Bounds ordinary calls, so that a burst of them cannot hold up a lease's renewal."""
        try:
            async with asyncio.timeout(_MAX_QUEUE_SECONDS):
                await self._slots.acquire()
        except TimeoutError:
            raise self._unreachable({}, "too many requests are waiting for it") from None
        try:
            yield
        finally:
            self._slots.release()

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, request: object, reply: type[T]
    ) -> AsyncIterator["Stream[T]"]:
        """A streaming call to the endpoint that last answered, with the token that last worked."""
        endpoint = self._endpoints[0]
        try:
            async with asyncio.timeout(self._config.timeout_seconds):
                response = await self._post(endpoint, path, request, self._token)
            with contextlib.closing(response):
                stream = Stream(endpoint, response, reply)
                self._streams.add(stream)
                yield stream
        except aiohttp.ClientError as error:
            raise self._unreachable({endpoint: f"the stream broke: {error}"}) from error
        except (EndpointError, TimeoutError) as error:
            self._check_open()
            raise self._unreachable({endpoint: str(error) or "no answer"}) from error

    async def _log_in(self, expired: str) -> None:
        async with self._logging_in:
            if self._token != expired:
                return
            request = {"name": self._config.user, "password": self._config.password}
            try:
                reply = await self._call("auth/authenticate", request, LoginReply, "", False)
                self._token = reply.token
            except LoginDisabledError:
                self._token = ""

    async def _call(self, path: str, request: object, reply: type[T], token: str, once: bool) -> T:
        reasons: dict[str, str] = {}

        async def ask(endpoint: str) -> T:
            reasons.setdefault(endpoint, f"no answer in {self._config.timeout_seconds:g} s")
            try:
                answer = await self._exchange(endpoint, path, request, reply, token)
            except EndpointError as error:
                reasons[endpoint] = str(error)
                raise
            self._endpoints.rotate(-self._endpoints.index(endpoint))
            return answer

        first = self._endpoints[0]
        try:
            async with asyncio.timeout(self._config.timeout_seconds):
                return await self._ask_around(ask, once)
        except (EndpointError, TimeoutError) as error:
            if self._endpoints[0] == first:
                self._endpoints.rotate(-1)
            raise self._unreachable(reasons) from error

    async def _ask_around(self, ask: Callable[[str], Awaitable[T]], once: bool) -> T:
        # Each is asked more than once: a try may draw a dead connection from the pool, or be
        # passed on to a paused leader just before another is elected.
        untried = collections.deque([*self._endpoints] * _ROUNDS)
        asking: dict[asyncio.Future[T], str] = {}
        try:
            while True:
                if untried:
                    endpoint = untried.popleft()
                    asking[asyncio.ensure_future(ask(endpoint))] = endpoint
                rounds_waiting = 1 + len(asking) // (len(self._endpoints) + 1)
                hedge_after = _HEDGE_SECONDS * rounds_waiting if untried and not once else None
                done, _ = await asyncio.wait(
                    asking, timeout=hedge_after, return_when="FIRST_COMPLETED"
                )
                for attempt in done:
                    endpoint, error = asking.pop(attempt), attempt.exception()
                    if not isinstance(error, EndpointError) or (once and error.maybe_applied):
                        return attempt.result()
                    if error.passing:
                        untried.append(endpoint)
                        await asyncio.sleep(_ELECTION_POLL_SECONDS)
                    elif not (untried or asking):
                        raise error
        finally:
            for attempt in asking:
                attempt.cancel()
                attempt.add_done_callback(lambda loser: loser.cancelled() or loser.exception())

    async def _exchange(
        self, endpoint: str, path: str, request: object, reply: type[T], token: str
    ) -> T:
        try:
            async with await self._post(endpoint, path, request, token) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            raise explain_connection(endpoint, error) from error
        answer = parse(body, reply) if response.status == 200 else None
        if answer is None:
            raise explain_reply(endpoint, response.status, body)
        return answer

    async def _post(
        self, endpoint: str, path: str, request: object, token: str
    ) -> aiohttp.ClientResponse:
        self._check_open()
        return await self._session.post(
            f"{endpoint}/v3/{path}",
            data=io.BytesIO(msgspec.json.encode(request)),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": token} if token else {}),
            allow_redirects=False,
            # aiohttp pools connections by their context, so a new one takes effect at once.
            ssl=self._tls.get() if self._tls else True,
        )

    def _check_open(self) -> None:
        if self._session.closed:
            raise ClosedError("this keyspace is closed. Open it again.")

    def _unreachable(self, reasons: dict[str, str], otherwise: str = "no answer") -> Exception:
        reasons = reasons or {", ".join(self._config.endpoints): otherwise}
        tried = ", ".join(f"{endpoint} ({reason})" for endpoint, reason in reasons.items())
        return UnavailableError(
            f"cannot reach etcd at {tried}. "
            "Check that most of its members are running, and that --etcd names their client URLs."
        )


class Stream(Generic[T]):
    """The replies of a streaming call. It never ends well: when it stops, iterating raises."""

    def __init__(self, endpoint: str, response: aiohttp.ClientResponse, reply: type[T]) -> None:
        self._endpoint = endpoint
        self._response = response
        self._line_type: type[Streamed[T]] = Streamed[reply]  # type: ignore[valid-type]
        self._buffer = bytearray()

    def abort(self, reason: str) -> None:
        self._response.content.set_exception(EndpointError(reason, maybe_applied=True))

    async def next(self) -> T:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            data = await self._response.content.readany()
            if not data or searched > _MAX_LINE_BYTES:
                raise EndpointError("the stream ended", maybe_applied=True)
            self._buffer += data
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        streamed = parse(line, self._line_type)
        if streamed is None:
            raise explain_reply(self._endpoint, self._response.status, line)
        return streamed.result
