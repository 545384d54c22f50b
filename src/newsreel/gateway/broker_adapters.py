"""A broker's HTTP, gRPC, metrics and console, joined to its native protocol."""

import asyncio
from collections.abc import Callable

from newsreel.broker.broker import Broker
from newsreel.gateway.console.pages import Console
from newsreel.gateway.doors import Doors
from newsreel.gateway.gazette.routes import ProcessId
from newsreel.gateway.gazette.server import make_grpc_server
from newsreel.gateway.http.journals import make_http_server
from newsreel.gateway.http.tables.door import TableDoor
from newsreel.gateway.metrics.broker import add_metrics
from newsreel.gateway.port import probes
from newsreel.gateway.port.listener import Port
from newsreel.gateway.port.security import Security


class Adapters:
    def __init__(
        self,
        broker: Broker,
        cluster: str,
        security: Security,
        port: Port,
        *,
        native: Callable[[], asyncio.Protocol],
        loopback: bool,
        readiness: probes.Readiness,
    ) -> None:
        me, staging = broker.context.membership.member, broker.context.settings.staging
        self._doors = Doors(
            security,
            loopback=loopback,
            url=me.url,
            zone=me.zone,
            native=native,
            staging=staging,
            table_of=broker.context.tables.checked_by,
        )
        self.http = make_http_server(self._doors, readiness=readiness)
        self.grpc = make_grpc_server(self._doors, ProcessId(cluster, me.id, me.zone), self.http)
        add_metrics(self.http, broker, self._doors, security.peer_credentials(), port)
        self._tables = TableDoor(self._doors, broker.context.threads)
        self._tables.add_to(self.http)
        Console(broker, self._doors, cluster).add_to(self.http)

    async def close(self) -> None:
        await self.grpc.close()
        await self.http.close()
        await self._tables.close()
        await self._doors.close()
