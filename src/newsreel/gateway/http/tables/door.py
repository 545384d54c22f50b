"""The routes of tables, and what all their requests go through."""

import asyncio
import contextlib
import functools
from pathlib import Path

import msgspec
from aiohttp import hdrs, web
from ruamel.yaml import YAML

from newsreel.broker.scheduling import Threads, unexpected
from newsreel.gateway.doors import Doors
from newsreel.gateway.http.replies import RefusedError
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.http.tables import origins
from newsreel.gateway.http.tables.answers import error_response, json_response
from newsreel.gateway.http.tables.parameters import post_of, read_of
from newsreel.gateway.http.tables.posting import Poster
from newsreel.gateway.http.tables.reading import Readers
from newsreel.gateway.http.tables.streams import Events, Lines
from newsreel.model.errors import NewsreelError
from newsreel.model.labels import TABLE, check_label_value
from newsreel.wire.auth.tokens import UNCHECKED, Capability

TABLES = "/~tables"
DESCRIPTION = "/~openapi.json"


class TableDoor:
    def __init__(self, doors: Doors, threads: Threads) -> None:
        self._doors = doors
        self._poster = Poster(doors, threads)
        self._readers = Readers(threads)

    def add_to(self, server: HttpServer) -> None:
        server.add_door(TABLES, self._handle)
        server.add_door(DESCRIPTION, self._handle)

    async def close(self) -> None:
        await self._poster.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        origin, headers = request.headers.get(hdrs.ORIGIN), {}
        try:
            self._doors.check_origin(request.headers.get(hdrs.HOST), origin, for_tables=True)
            headers = origins.lent_to(origin)
            return await self._answer(request, headers)
        except (NewsreelError, RefusedError) as error:
            return error_response(error, headers)
        except Exception as error:
            return error_response(unexpected(error), headers)

    async def _answer(
        self, request: web.BaseRequest, headers: dict[str, str]
    ) -> web.StreamResponse:
        methods = ["GET", "OPTIONS"] if request.path == DESCRIPTION else ["GET", "POST", "OPTIONS"]
        allow = {"Allow": ", ".join(methods)}
        if request.method not in methods:
            raise RefusedError(405, "read with GET, and add rows to a table with POST.", allow)
        if request.method == hdrs.METH_OPTIONS:
            return web.Response(status=204, headers=headers | allow | origins.PREFLIGHT)
        if request.path == DESCRIPTION:
            return json_response(await asyncio.to_thread(_description), 200, headers)
        table = request.path.removeprefix(TABLES).strip("/")
        if not (table and request.path.startswith(TABLES)):
            raise RefusedError(404, f"a table is at {TABLES}/NAME. See {DESCRIPTION}.")
        check_label_value(TABLE, table)
        if request.method == hdrs.METH_GET:
            return await self._get(request, table, headers)
        answer, is_repeat = await self._poster.post(request, table, post_of(request))
        replayed = {origins.REPLAYED_HEADER: "true"} if is_repeat else {}
        return json_response(answer, 200, headers | replayed)

    async def _get(
        self, request: web.BaseRequest, table: str, headers: dict[str, str]
    ) -> web.StreamResponse:
        read, authorization = read_of(request), origins.authorization_of(request)
        stream = (Events if read.as_events else Lines)(request, read, headers)
        reading = self._readers.reading(table, read, stream)
        with contextlib.suppress(ConnectionError):
            try:
                async with self._doors.enter(authorization, Capability.READ) as (claims, client):
                    if "token" in request.query and claims is not UNCHECKED:
                        origins.check_url_token(claims)
                    if read.is_over:
                        # Nothing else tells an EventSource, without an error, to stop asking.
                        return web.Response(status=204, headers=headers)
                    await reading.run(client)
            except NewsreelError as error:
                await stream.fail(error, reading.sent)
            except ConnectionError:
                raise
            except Exception as error:
                await stream.fail(unexpected(error), reading.sent)
        return stream.response


@functools.cache
def _description() -> bytes:
    return msgspec.json.encode(YAML(typ="safe").load(Path(__file__).with_name("openapi.yaml")))
