"""How a request over HTTP or gRPC becomes claims, and a client that has just those rights.

An adapter does all its work through that client, so a broker's native connection is the one
place that decides what a token may see and do.
"""

import asyncio
import contextlib
import dataclasses
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from newsreel.broker.server.inside import Inside
from newsreel.broker.server.staging import Staging
from newsreel.gateway.client import DoorClient
from newsreel.gateway.port.listener import IdleClock, idle_clock
from newsreel.gateway.port.security import Security
from newsreel.model.errors import (
    ForbiddenError,
    UnauthenticatedError,
    UnavailableError,
)
from newsreel.model.table import TableRecord
from newsreel.wire.addresses import is_loopback
from newsreel.wire.auth.tokens import UNCHECKED, Capability, Claims

MAX_CLIENTS = 1024

_RECHECK_SECONDS = 0.5
_UNUSED_CLIENT_SECONDS = 60.0
_CLOSE_SECONDS = 0.1


class Doorman:
    """Checks who is at a server's port. `loopback` says that only this machine can reach it."""

    def __init__(self, security: Security, *, loopback: bool) -> None:
        self._security = security
        self._loopback = loopback
        self._verify = security.verifier

    def check_origin(self, host: str | None, origin: str | None, for_tables: bool = False) -> None:
        """Keep web pages out: a browser reaches loopback and intranets on any site's behalf."""
        host = (host or "localhost").lower()
        # A site can point its own name at 127.0.0.1, which makes it the same origin.
        local = is_loopback(re.sub(r":[0-9]*$", "", host).strip("[]"))
        if self._loopback and not local and not self._security.needs_tokens:
            raise ForbiddenError("this server serves only localhost. Use that name or 127.0.0.1.")
        if origin is None or origin.lower() == f"{self._security.scheme}://{host}":
            return
        if not (for_tables and self._security.allows_origin(origin)):
            remedy = " To let this one use tables, name it in `serve --allow-origin`." * for_tables
            raise ForbiddenError(f"this server does not serve web pages of another origin.{remedy}")

    @contextlib.asynccontextmanager
    async def admit(self, authorization: str | None, need: Capability) -> AsyncIterator[Claims]:
        """The claims of an Authorization header, which must have one of the capabilities.

        If the token expires or its key is withdrawn, the block ends with UnauthenticatedError.
        """
        if (verify := self._verify) is None:
            with idle_clock.get(IdleClock()).busy():
                yield UNCHECKED
            return
        token = _bearer(authorization)
        claims = verify(token)
        claims.require(need)
        loop = asyncio.get_running_loop()
        lapse: UnauthenticatedError | None = None
        timer: asyncio.TimerHandle

        def recheck() -> None:
            nonlocal lapse, timer
            try:
                left = verify(token).seconds_left
                timer = loop.call_later(min(left, _RECHECK_SECONDS), recheck)
            except UnauthenticatedError as error:
                lapse = error
                stay.reschedule(loop.time())

        timer = loop.call_later(min(claims.seconds_left, _RECHECK_SECONDS), recheck)
        try:
            async with asyncio.timeout(None) as stay:
                with idle_clock.get(IdleClock()).busy():
                    yield claims
        except TimeoutError:
            if lapse is None:
                raise
            raise lapse from None
        finally:
            timer.cancel()


class Caller(NamedTuple):
    claims: Claims
    client: DoorClient


class Doors(Doorman):
    """`url` is this broker's, and `native` makes the serving end of a connection to it."""

    def __init__(
        self,
        security: Security,
        *,
        loopback: bool,
        url: str,
        zone: str,
        native: Callable[[], asyncio.Protocol] | None,
        staging: Staging,
        table_of: Callable[[str], TableRecord | None],
    ) -> None:
        super().__init__(security, loopback=loopback)
        self.staging = staging
        # A journal's table, as this broker knows it. It pays no heed to a caller's rights.
        self.table_of = table_of
        self._url = url
        self._zone = zone
        self._native = native
        self._tls = security.credentials()
        # Least recently used first. Gazette's clients sign a new token for every call.
        self._shared: dict[Claims, _Shared] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def enter(self, authorization: str | None, need: Capability) -> AsyncIterator[Caller]:
        """As `admit`, with a client that is shared by callers of equal rights. Do not close it."""
        async with self.admit(authorization, need) as claims:
            shared = self._share(claims)
            visit = object()
            token = "" if claims is UNCHECKED else _bearer(authorization)
            shared.visits[visit] = claims.expires, token
            if claims.expires >= shared.expires or not self._is_good(shared.token):
                shared.expires, shared.token = claims.expires, token
            try:
                yield Caller(claims, shared.client)
            finally:
                del shared.visits[visit]
                shared.left_at = time.monotonic()

    async def close(self) -> None:
        for rights in list(self._shared):
            self._dismiss(rights)
        if self._closing:
            _, late = await asyncio.wait(self._closing, timeout=_CLOSE_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _share(self, claims: Claims) -> "_Shared":
        rights = dataclasses.replace(claims, expires=0, subject="")
        shared = self._shared.pop(rights, None)
        if shared is None:
            self._make_room()
            credentials = Inside(
                url=self._url,
                native=self._native,
                tls=self._tls,
                current=lambda: self._best_token(made),
            )
            made = shared = _Shared(DoorClient(self._url, zone=self._zone, credentials=credentials))
        self._shared[rights] = shared
        return shared

    def _best_token(self, shared: "_Shared") -> str:
        """The longest-lived of its callers' tokens. A door signs none, so it cannot widen any."""
        if not self._is_good(shared.token):
            good = (visit for visit in shared.visits.values() if self._is_good(visit[1]))
            shared.expires, shared.token = max(good, default=(0.0, shared.token))
        return shared.token

    def _is_good(self, token: str) -> bool:
        try:
            return self._verify is None or bool(self._verify(token))
        except UnauthenticatedError:
            return False

    def _make_room(self) -> None:
        stale = time.monotonic() - _UNUSED_CLIENT_SECONDS
        for rights, shared in list(self._shared.items()):
            if not shared.visits and (shared.left_at < stale or len(self._shared) >= MAX_CLIENTS):
                self._dismiss(rights)
        if len(self._shared) >= MAX_CLIENTS:
            raise UnavailableError(
                f"requests with {MAX_CLIENTS} different rights are under way. Try again soon."
            )

    def _dismiss(self, rights: Claims) -> None:
        task = asyncio.create_task(self._shared.pop(rights).client.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


@dataclass
class _Shared:
    client: DoorClient
    token: str = field(default="", repr=False)
    expires: float = 0.0
    visits: dict[object, tuple[float, str]] = field(default_factory=dict, repr=False)
    left_at: float = 0.0


def _bearer(authorization: str | None) -> str:
    scheme, _, token = (authorization or "").strip().partition(" ")
    if scheme and scheme.lower() != "bearer":
        raise UnauthenticatedError("send the token as 'Authorization: Bearer TOKEN'.")
    return token.strip()
