"""The tokens that tasks carry: short-lived, and for one query's journals. Brokers make them.

Spark may start a task long after it was pickled, and a task may run for hours. So the driver
renews a token for those who have its ticket, on a port of its own, for as long as it lives.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import os
import secrets
import socket
import time
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pyspark import SparkContext

from newsreel.client.blocking import inner
from newsreel.client.bucket import names_a_store
from newsreel.client.journals import source_of
from newsreel.client.loop_thread import LoopThread
from newsreel.model.errors import NewsreelError
from newsreel.model.selector import parse_selector
from newsreel.spark.errors import SparkError
from newsreel.spark.workers.driver import addresses, listen
from newsreel.spark.workers.process import shared_client
from newsreel.wire import messages as wire
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import MAX_TOKEN_BYTES, Capability, unverified_claims

TOKEN_SECONDS = 600.0

_TICKET_BYTES = 32
_NONCE_BYTES = 12
_TIMEOUT_SECONDS = 10.0


class Scope(NamedTuple):
    capabilities: Capability
    selector: str


@dataclasses.dataclass(frozen=True)
class Grant:
    """Calling it gives the token to show now. From `renew_at` on, that is one from the driver."""

    token: str = dataclasses.field(repr=False)
    renew_at: float
    ticket: bytes = dataclasses.field(repr=False)
    driver: tuple[str, int]

    def __call__(self) -> str:
        if time.time() < self.renew_at:
            return self.token
        try:
            return self._renewed()
        except OSError as error:
            if _seconds_left(self.token):
                return self.token
            raise SparkError(
                f"this task's token has expired, and the driver at {self.driver[0]}, port "
                f"{self.driver[1]}, gave no new one: {error.strerror or error}. Check that "
                "executors can reach that port, and that the driver's own token is still good."
            ) from None

    def _renewed(self) -> str:
        with socket.create_connection(self.driver, _TIMEOUT_SECONDS) as connection:
            connection.sendall(_name_of(self.ticket))
            with connection.makefile("rb") as answer:
                nonce, sealed = answer.read(_NONCE_BYTES), answer.read(2 * MAX_TOKEN_BYTES)
        try:
            return AESGCM(self.ticket).decrypt(nonce, sealed, None).decode()
        except (InvalidTag, ValueError):
            raise ConnectionError("it refused") from None


class _Issuer:
    """Has the current token of one scope."""

    def __init__(self, url: str, credentials: Credentials, scope: Scope) -> None:
        self.ticket = secrets.token_bytes(_TICKET_BYTES)
        self._url, self._credentials, self._scope = url, credentials, scope
        self._last = "", "", 0.0

    def current(self) -> tuple[str, float]:
        """A token with at least half of its life left, and the time at which that ends."""
        own, (made_from, token, renew_at) = self._credentials.bearer(), self._last
        if own != made_from or time.time() >= renew_at:
            token = self._narrow(own)
            renew_at = time.time() + (_seconds_left(token) or TOKEN_SECONDS) / 2
            self._last = own, token, renew_at
        return token, renew_at

    def _narrow(self, own: str) -> str:
        client, (capabilities, selector) = shared_client(self._url, self._credentials), self._scope
        claims, reads = unverified_claims(own), []
        if claims and claims.reads and capabilities & Capability.READ:
            names = [journal.name for journal in client.journals(selector)]
            reads = [one for one in claims.reads if any(name.startswith(one) for name in names)]
        call = wire.Narrow(0, capabilities.value, parse_selector(selector), reads, TOKEN_SECONDS)
        return inner(client).call(lambda aio: source_of(aio).call(call, str))


_issuers: dict[tuple[str, Credentials, Scope], _Issuer] = {}
_by_ticket: dict[bytes, _Issuer] = {}


def issue(context: SparkContext, url: str, credentials: Credentials, scope: Scope) -> Grant | None:
    """Call it in the driver. None if tasks need no token."""
    if names_a_store(url) or not credentials.bearer():
        return None
    issuer = _issuers.setdefault((url, credentials, scope), _Issuer(url, credentials, scope))
    token, renew_at = issuer.current()
    if not token:
        return None
    _by_ticket[_name_of(issuer.ticket)] = issuer
    bind, host = addresses(context)
    return Grant(token, renew_at, issuer.ticket, (host.strip("[]"), _serve(bind, os.getpid())))


@functools.cache
def _serve(bind: str, _process: int) -> int:
    """The port on which this process renews tokens."""
    listener = listen(bind)
    LoopThread().run(asyncio.start_server(_renew, sock=listener))
    return int(listener.getsockname()[1])


async def _renew(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, NewsreelError):
        name = await asyncio.wait_for(reader.readexactly(_TICKET_BYTES), _TIMEOUT_SECONDS)
        if issuer := _by_ticket.get(name):
            token, _ = await asyncio.to_thread(issuer.current)
            nonce = secrets.token_bytes(_NONCE_BYTES)
            writer.write(nonce + AESGCM(issuer.ticket).encrypt(nonce, token.encode(), None))


def _name_of(ticket: bytes) -> bytes:
    return hashlib.sha256(ticket).digest()


def _seconds_left(token: str) -> float:
    claims = unverified_claims(token)
    return claims.seconds_left if claims else 0.0
