"""A server's settings, checked before it touches anything, and the addresses that they give it."""

import ipaddress
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from newsreel.broker.replication.core.takeover import RESET_MARGIN_BYTES
from newsreel.broker.server.staging import MAX_STAGED_BYTES
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.gateway.port.listener import MAX_CONNECTIONS
from newsreel.gateway.port.owners import check_users_are_known
from newsreel.gateway.port.security import Security
from newsreel.model.errors import InvalidInputError
from newsreel.model.names import TOKEN_PUNCTUATION, check_text, check_zone
from newsreel.model.units import format_size
from newsreel.store.policy import StorePolicy
from newsreel.store.urls import normalise
from newsreel.wire.addresses import join_address, split_address, uses_tls
from newsreel.wire.messages import MAX_APPEND_BYTES, MAX_INLINE_BYTES

MAX_WORKERS = 64

_HIGHEST_PORT = 65535
# What `reset-head` skips must exceed this and the largest append together.
_HIGHEST_MAX_UNSTORED = RESET_MARGIN_BYTES // 4


@dataclass(frozen=True)
class Worker:
    """A further broker's tie to the first of its `serve`.

    `disk` is the id of the folder that they share, and `pipe` the descriptor that leads to the
    first. One that is `retiring` takes no journals: it stores what it holds, and ends.
    """

    disk: str
    retiring: bool
    pipe: int = -1


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    listen: str | None = None
    advertise: str | None = None
    etcd: EtcdConfig | None = None
    zone: str = "local"
    host: str | None = None
    id: str | None = None
    lease_seconds: float = 3.0
    drain_seconds: float = 20.0
    security: Security = field(default_factory=Security)

    def __post_init__(self) -> None:
        check_zone("--zone", self.zone)
        if self.id is not None:
            check_text("--id", self.id, TOKEN_PUNCTUATION, 1, self._longest_id())
        if self.listen is not None:
            host_and_port("--listen", self.listen)
        if self.advertise:
            host_and_port("--advertise", self.advertise)

    def _longest_id(self) -> int:
        return 128


@dataclass(frozen=True, kw_only=True)
class ConsumerConfig(ServerConfig):
    broker: str
    folder: Path


@dataclass(frozen=True, kw_only=True)
class BrokerConfig(ServerConfig):
    data: Path
    listen: str = "127.0.0.1:8080"
    store: str | None = None
    max_unstored: int | None = None
    max_append: int = MAX_APPEND_BYTES
    max_staged: int = MAX_STAGED_BYTES
    max_connections: int = MAX_CONNECTIONS
    allow_stores: tuple[str, ...] = ()
    file_root: Path | None = None
    workers: int = 1
    worker: Worker | None = None
    embedded: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.workers <= MAX_WORKERS:
            raise InvalidInputError(f"--workers is from 1 to {MAX_WORKERS}, or `auto`.")
        for flag, address in (("--listen", self.listen), ("--advertise", self.advertise)):
            if address and self.workers > 1:
                shifted(flag, address, self.workers - 1)
        if self.store:
            normalise(self.store)
        StorePolicy("", self.allow_stores)
        if self.etcd is not None and not self.store:
            raise InvalidInputError(
                "a cluster's brokers need a store that they share, since any of them may be "
                "replaced. Add --store with a bucket's URL, or a folder that all of them mount."
            )
        if (self.max_unstored or 0) > _HIGHEST_MAX_UNSTORED:
            raise InvalidInputError(
                f"--max-unstored is at most {format_size(_HIGHEST_MAX_UNSTORED)}."
            )
        if not MAX_INLINE_BYTES <= self.max_append <= MAX_APPEND_BYTES:
            raise InvalidInputError(
                f"--max-append is from {format_size(MAX_INLINE_BYTES)} "
                f"to {format_size(MAX_APPEND_BYTES)}."
            )
        if self.max_staged < 2 * MAX_INLINE_BYTES:
            raise InvalidInputError(
                f"--max-staged is at least {format_size(2 * MAX_INLINE_BYTES)}."
            )

    def _longest_id(self) -> int:
        # A worker's is the first broker's, with its number added.
        return 256 if self.worker else 128


class Addresses(NamedTuple):
    """`url` is for other machines, and `local_url` for this one. On `loopback`, only that works."""

    url: str
    local_url: str
    loopback: bool


def host_and_port(flag: str, address: str) -> tuple[str, int]:
    """`:8080` listens on every interface."""
    anywhere = flag == "--listen" and address.startswith(":")
    try:
        return split_address(f"0.0.0.0{address}" if anywhere else address)
    except InvalidInputError:
        raise InvalidInputError(
            f"{flag} {address!r} is not an address. Write HOST:PORT, as in 127.0.0.1:8080."
        ) from None


def shifted(flag: str, address: str, by: int) -> str:
    """The address with a port so much higher. Port 0 stays, to take a free one."""
    host, port = host_and_port(flag, address)
    if port + by > _HIGHEST_PORT:
        raise InvalidInputError(
            f"each worker takes the next port, and {flag} {address} leaves none for worker {by}. "
            "Choose a lower port."
        )
    return join_address(host, port and port + by, uses_tls(address))


def addresses_of(listener: socket.socket, advertise: str | None, security: Security) -> Addresses:
    """Refuses a listener that `security` would leave open to a network, or to other users."""
    host, port = listener.getsockname()[:2]
    address, tls = ipaddress.ip_address(host), security.tls is not None
    url = local_url = join_address(host, port, tls)
    security.check_listen(url, address.is_loopback)
    if security.is_private:
        try:
            check_users_are_known(listener)
        except OSError as error:
            raise InvalidInputError(
                f"this kernel does not say which user a connection is from (sock_diag: "
                f"{error.strerror}), so a server without keys cannot keep other users out. "
                "If all users of this machine are trusted, set NEWSREEL_INSECURE=1."
            ) from None
    if address.is_unspecified:
        url = join_address(socket.gethostname(), port, tls)
        local_url = join_address("::1" if address.version == 6 else "127.0.0.1", port, tls)
    if advertise:
        url = join_address(*split_address(advertise), tls or uses_tls(advertise))
    return Addresses(url, local_url, address.is_loopback)
