"""The console's routes. Its files are open to all; its data goes by the request's token."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import hdrs, web

from newsreel.broker.broker import Broker
from newsreel.gateway.console import journal, lag, table, tail
from newsreel.gateway.console.heads import HeadsPoller
from newsreel.gateway.console.overview import ORDERS, overview
from newsreel.gateway.console.records.pages import one_record, page_of_records
from newsreel.gateway.doors import Caller, Doors
from newsreel.gateway.http.replies import INERT, RefusedError
from newsreel.gateway.http.server import HttpServer
from newsreel.model.errors import InvalidInputError, UnavailableError
from newsreel.model.fragment import LAST_OFFSET
from newsreel.wire.auth.tokens import Capability

# Requests for data that are answered at once. The console must not crowd out appends.
MAX_REQUESTS = 32
_TIMEOUT_SECONDS = 10.0

_FILES = "/~console/"
_DATA = "/~console/api/"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_FILE_HEADERS = {**INERT, "Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}

Query = Mapping[str, str]
Page = Callable[[Caller, Query], Awaitable[Any]]


class Console:
    def __init__(self, broker: Broker, doors: Doors, cluster: str) -> None:
        self._context = broker.context
        self._doors = doors
        self._poller = HeadsPoller(broker)
        self._counts = table.RowCounts(broker.context)
        self._answering = 0
        # A page that has outlived its cluster must drop all that it remembers.
        self._headers = {**INERT, "X-Cluster": cluster}

    def add_to(self, server: HttpServer) -> None:
        server.add_route("/", _file)
        server.add_route(_FILES, _file)
        pages: dict[str, tuple[Page, Capability]] = {
            "overview": (self._overview, Capability.LIST),
            "journal": (self._journal, Capability.LIST),
            "lag": (self._lag, Capability.LIST),
            "failures": (self._failures, Capability.LIST),
            "groups": (lambda caller, _: lag.groups(caller), Capability.READ),
            "table": (self._table, Capability.LIST),
            "rows": (self._rows, Capability.LIST),
            "records": (self._records, Capability.READ),
            "record": (self._record, Capability.READ),
            "fragments": (_fragments, Capability.READ),
            "tail": (_tail, Capability.READ),
            "line": (_line, Capability.READ),
        }
        for name, (page, need) in pages.items():
            server.add_route(_DATA + name, functools.partial(self._answer, page, need))

    async def _answer(
        self, page: Page, need: Capability, request: web.BaseRequest
    ) -> web.StreamResponse:
        async with self._doors.enter(request.headers.get(hdrs.AUTHORIZATION), need) as caller:
            if self._answering >= MAX_REQUESTS:
                raise UnavailableError(f"this console is answering {MAX_REQUESTS} requests.")
            self._answering += 1
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    body = msgspec.json.encode(await page(caller, request.query))
            except TimeoutError:
                raise UnavailableError(
                    f"no answer came within {_TIMEOUT_SECONDS:g} s. A long journal takes a while "
                    "to list. If this lasts, check the brokers, etcd and the store."
                ) from None
            finally:
                self._answering -= 1
        return web.Response(body=body, content_type="application/json", headers=self._headers)

    async def _overview(self, caller: Caller, query: Query) -> Any:
        wanted = query.get("selector", "").strip()
        order, page = query.get("order", "name"), _number(query, "page") or 0
        if order not in ORDERS:
            raise InvalidInputError(f"cannot order by {order!r}. Choose from {', '.join(ORDERS)}.")
        heads = await self._poller.read()
        return await overview(self._context, heads, caller.claims, wanted, order, page)

    async def _journal(self, caller: Caller, query: Query) -> Any:
        found = await caller.client.journal(query.get("name", ""))
        return journal.details(self._context, await self._poller.read(), caller.claims, found)

    async def _lag(self, caller: Caller, query: Query) -> Any:
        return await lag.lag(self._context, caller, _number(query, "page") or 0)

    async def _failures(self, caller: Caller, query: Query) -> Any:
        return await lag.failures(self._context, caller)

    async def _table(self, caller: Caller, query: Query) -> Any:
        heads, name = await self._poller.read(), query.get("name", "")
        return await table.details(self._context, self._counts, heads, caller, name)

    async def _rows(self, caller: Caller, query: Query) -> Any:
        wanted, heads = query.get("selector", "").strip(), await self._poller.read()
        shown = await overview(self._context, heads, caller.claims, wanted, "name", 0)
        names = [totals.name for totals in shown["tables"]]
        return await table.row_counts(self._counts, heads, caller, names)

    async def _records(self, caller: Caller, query: Query) -> Any:
        return await page_of_records(caller.client, self._context.threads, query)

    async def _record(self, caller: Caller, query: Query) -> Any:
        name, number, offset = (
            query.get("name", ""),
            _number(query, "number"),
            _number(query, "offset"),
        )
        return await one_record(caller.client, self._context.threads, name, number, offset)


async def _fragments(caller: Caller, query: Query) -> Any:
    return await journal.fragments(
        caller.client, query.get("name", ""), _number(query, "from") or 0
    )


async def _tail(caller: Caller, query: Query) -> Any:
    return await tail.tail(caller.client, query.get("name", ""), _number(query, "from"))


async def _line(caller: Caller, query: Query) -> Any:
    return await tail.line_from(caller.client, query.get("name", ""), _number(query, "from") or 0)


def _number(query: Query, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (re.fullmatch("[0-9]{1,19}", text) and int(text) <= LAST_OFFSET):
        raise InvalidInputError(f"{name} must be a whole number from 0 up, not {text[:40]!r}.")
    return None if text is None else int(text)


async def _file(request: web.BaseRequest) -> web.StreamResponse:
    if request.path not in _files():
        raise RefusedError(404, "the console has no such file. Its page is at /.")
    body, content_type = _files()[request.path]
    return web.Response(
        body=body, content_type=content_type, charset="utf-8", headers=_FILE_HEADERS
    )


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """By path, so that no request ever names a file on disk."""
    return {
        "/" if path.name == "index.html" else _FILES + path.name: (path.read_bytes(), kind)
        for path in Path(__file__).with_name("static").iterdir()
        if (kind := _TYPES.get(path.suffix))
    }
