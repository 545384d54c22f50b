"""Everything that answers on a consumer's port."""

import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from newsreel.consumer.coordination.host import Host
from newsreel.gateway.doors import Doorman
from newsreel.gateway.gazette.server import make_shard_server
from newsreel.gateway.http.queries import QueryServer
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.metrics.consumer import add_metrics
from newsreel.gateway.port import probes
from newsreel.gateway.port.listener import Port
from newsreel.gateway.port.security import Security


@contextlib.asynccontextmanager
async def consumer_port(
    host: Host, listener: socket.socket, security: Security, *, loopback: bool, folder: Path
) -> AsyncIterator[None]:
    """Metrics report on the disk of `folder`."""

    def readiness() -> probes.Verdict:
        serving = host.membership.joined and not host.membership.member.draining
        return probes.IS_READY if serving else probes.NOT_READY

    async with contextlib.AsyncExitStack() as stack:
        doorman = Doorman(security, loopback=loopback)
        queries = QueryServer(host, doorman, security)
        stack.push_async_callback(queries.close)
        http = HttpServer(doorman, readiness=readiness, fallback=queries.handle)
        stack.push_async_callback(http.close)
        grpc = make_shard_server(host, doorman, queries, http)
        stack.push_async_callback(grpc.close)
        port = Port(
            http=http.protocol_factory,
            grpc=grpc.protocol_factory,
            tls=security.tls,
            is_private=lambda: loopback and security.is_private,
            readiness=readiness,
        )
        add_metrics(http, host, doorman, port, folder)
        await port.open(listener)
        stack.callback(port.close)
        yield
