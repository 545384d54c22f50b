"""Gazette's services on a port. Protobuf and h2 load only when the first caller comes."""

import asyncio
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from aiohttp import web

from newsreel.gateway.doors import Doorman, Doors
from newsreel.gateway.gazette.routes import ProcessId
from newsreel.gateway.gazette.transport.calls import Service
from newsreel.gateway.http.server import HttpServer

if TYPE_CHECKING:
    from newsreel.consumer.coordination.host import Host
    from newsreel.gateway.gazette.transport.over_grpc import GrpcTransport
    from newsreel.gateway.http.queries import QueryServer


class GrpcServer:
    """Serves one service as gRPC, and as JSON at those paths of `http` that name a method."""

    def __init__(
        self, make_service: Callable[[], Service], http: HttpServer, json_paths: dict[str, str]
    ) -> None:
        self._make_service = make_service
        self._loading: asyncio.Task[None] | None = None
        self._transport: GrpcTransport | None = None
        self._service: Service
        for path, method in json_paths.items():
            http.add_route(path, functools.partial(self._serve_json, method), ("POST",))

    def protocol_factory(self) -> asyncio.Protocol:
        if self._transport is None:
            return _Early(self._loaded(), self.protocol_factory)
        return self._transport.protocol()

    async def close(self) -> None:
        if self._loading is not None:
            await asyncio.wait([self._loading])
        if self._transport is not None:
            await self._transport.close()

    def _loaded(self) -> asyncio.Task[None]:
        if self._loading is None or (self._loading.done() and self._transport is None):
            self._loading = asyncio.create_task(self._load())
        return self._loading

    async def _load(self) -> None:
        # The imports would hold the loop for a fifth of a second.
        await asyncio.to_thread(
            importlib.import_module, "newsreel.gateway.gazette.transport.over_json"
        )
        self._service = await asyncio.to_thread(self._make_service)
        from newsreel.gateway.gazette.transport.over_grpc import GrpcTransport

        self._transport = GrpcTransport(self._service)

    async def _serve_json(self, method: str, request: web.BaseRequest) -> web.StreamResponse:
        await asyncio.shield(self._loaded())
        from newsreel.gateway.gazette.transport.over_json import serve_json

        return await serve_json(self._service, method, request)


class _Early(asyncio.Protocol):
    """A connection that comes before the service is loaded. It waits, unread."""

    def __init__(self, loaded: asyncio.Task[None], make: Callable[[], asyncio.Protocol]) -> None:
        self._loaded = loaded
        self._make = make
        self._held = b""
        self._inner: asyncio.Protocol | None = None
        self._transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.pause_reading()
        self._loaded.add_done_callback(self._begin)

    def _begin(self, loaded: asyncio.Task[None]) -> None:
        if loaded.cancelled() or loaded.exception():
            self._transport.abort()
            loaded.result()
        elif not self._transport.is_closing():
            self._inner = self._make()
            self._inner.connection_made(self._transport)
            self._transport.resume_reading()
            self._inner.data_received(self._held)

    def data_received(self, data: bytes) -> None:
        if self._inner is None:
            self._held += data
        else:
            self._inner.data_received(data)

    def pause_writing(self) -> None:
        if self._inner is not None:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        if self._inner is not None:
            self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._inner is not None:
            self._inner.connection_lost(exc)


def make_grpc_server(doors: Doors, me: ProcessId, http: HttpServer) -> GrpcServer:
    """A broker's Journal service. Its JSON routes are added to `http`."""

    def make_service() -> Service:
        from newsreel.gateway.gazette.journals.service import journal_service

        return journal_service(doors, me)

    paths = {"/v1/journals/list": "List", "/v1/journals/read": "Read"}
    return GrpcServer(make_service, http, paths)


def make_shard_server(
    host: "Host", doorman: Doorman, queries: "QueryServer", http: HttpServer
) -> GrpcServer:
    """A consumer process's Shard service. Its JSON routes are added to `http`."""

    def make_service() -> Service:
        from newsreel.gateway.gazette.shards.service import shard_service

        return shard_service(host, doorman, queries)

    return GrpcServer(make_service, http, {"/v1/shards/list": "List", "/v1/shards/stat": "Stat"})
