"""The HTTP server of a port: it keeps web pages out, and finds each request's handler."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from newsreel.gateway.doors import Doorman
from newsreel.gateway.http.replies import RefusedError, error_response, text
from newsreel.gateway.port import probes
from newsreel.gateway.upload import IDLE_SECONDS
from newsreel.model.errors import NewsreelError

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_CLOSE_SECONDS = 1.0
# Of a URL, and of a header. A position in a table of a thousand partitions must fit.
MAX_LINE_BYTES = 32 << 10


def _is_our_fault(record: logging.LogRecord) -> bool:
    # aiohttp answers a malformed request with 400, and would also log a trace for each.
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log = logging.getLogger(__name__)
log.addFilter(_is_our_fault)


class HttpServer:
    """Answers probes and the added routes. Any other path goes to `fallback`."""

    def __init__(
        self,
        doorman: Doorman,
        *,
        readiness: probes.Readiness = lambda: probes.IS_READY,
        fallback: Handler | None = None,
    ) -> None:
        self._doorman = doorman
        self._readiness = readiness
        self._fallback = fallback
        self._routes: list[tuple[str, Collection[str], Handler]] = []
        self._doors: dict[str, Handler] = {}
        self.add_route(probes.LIVE, self._probe)
        self.add_route(probes.READY, self._probe)
        # Cancellation is what ends a tail whose client has left.
        self._server: Any = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=IDLE_SECONDS,
            logger=log,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
        )

    def add_route(
        self, path: str, handler: Handler, methods: Collection[str] = ("GET", "HEAD")
    ) -> None:
        """A path that ends in "/", other than "/" itself, takes all beneath it. The longest wins.

        No route hides a journal: a PUT, or a read with `?offset=`, goes to `fallback` unless
        the path starts with "/~", as no journal's name can.
        """
        self._routes.append((path, methods, handler))
        self._routes.sort(key=lambda route: -len(route[0]))

    def add_door(self, path: str, handler: Handler) -> None:
        """For "/~name" and all beneath it. The handler itself checks the origin and the method."""
        self._doors[path] = handler

    def protocol_factory(self) -> asyncio.Protocol:
        protocol: asyncio.Protocol = self._server()
        return protocol

    async def close(self) -> None:
        self._server.pre_shutdown()
        await self._server.shutdown(_CLOSE_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if door := self._doors.get("/".join(request.path.split("/", 2)[:2])):
            return await door(request)
        try:
            headers = request.headers
            self._doorman.check_origin(headers.get(hdrs.HOST), headers.get(hdrs.ORIGIN))
            return await self._handler_of(request)(request)
        except RefusedError as refusal:
            return refusal.response
        except NewsreelError as error:
            return error_response(error)

    def _handler_of(self, request: web.BaseRequest) -> Handler:
        path, method = request.path, request.method
        fallback = None if path.startswith("/~") else self._fallback
        if fallback and (method == hdrs.METH_PUT or "offset" in request.query):
            return fallback
        allowed: list[str] = []
        for route, methods, handler in self._routes:
            if path == route or (route != "/" and route.endswith("/") and path.startswith(route)):
                if method in methods:
                    return handler
                allowed += methods
        if fallback:
            return fallback
        if allowed:
            raise RefusedError(405, f"use {allowed[0]} here.", {"Allow": ", ".join(allowed)})
        raise RefusedError(404, "there is nothing at this path.")

    async def _probe(self, request: web.BaseRequest) -> web.StreamResponse:
        return text(*probes.answer(request.path, self._readiness()))
