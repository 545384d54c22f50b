"""Everything that answers on a broker's port."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from newsreel.broker.broker import Broker
from newsreel.broker.server.connection import Connection
from newsreel.gateway.port import probes
from newsreel.gateway.port.listener import Port
from newsreel.gateway.port.security import Security

if TYPE_CHECKING:
    from newsreel.gateway.broker_adapters import Adapters


def import_adapters() -> "type[Adapters]":
    """With aiohttp, this takes as long as all the other imports of a broker."""
    from newsreel.gateway.broker_adapters import Adapters

    return Adapters


def broker_port(
    stack: contextlib.AsyncExitStack,
    broker: Broker,
    cluster: str,
    security: Security,
    *,
    loopback: bool,
    is_stopping: Callable[[], bool],
    max_connections: int,
    lazy: bool,
) -> Port:
    """The adapters close with `stack`. If `lazy`, they load only when their first caller comes."""
    native = functools.partial(Connection, broker)

    def readiness() -> probes.Verdict:
        if is_stopping():
            return probes.NOT_READY
        if broker.context.sickness(broker.context.id):
            return 503, "sick: see `newsreel brokers list`"
        if count := broker.stalls.count:
            # It still serves reads and other journals, so requests must keep coming.
            return 200, f"ready, with {count} stalled journal(s): see `newsreel journals list`"
        return probes.IS_READY

    @functools.cache
    def adapters() -> "Adapters":
        made = import_adapters()(
            broker, cluster, security, port, native=native, loopback=loopback, readiness=readiness
        )
        stack.push_async_callback(made.close)
        return made

    port = Port(
        http=lambda: adapters().http.protocol_factory(),
        grpc=lambda: adapters().grpc.protocol_factory(),
        native=native,
        tls=security.tls,
        is_private=lambda: loopback and security.is_private,
        readiness=readiness,
        max_connections=max_connections,
    )
    if not lazy:
        adapters()
    return port
