"""An application's queries over HTTP. Any process takes one, and has the shard's primary answer."""

import asyncio
import contextlib
import logging
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import aiohttp
import msgspec
from aiohttp import hdrs, web
from yarl import URL

from newsreel.cluster.membership import Member
from newsreel.consumer.coordination.catalog import ShardNotFoundError, no_shard
from newsreel.consumer.coordination.host import Host
from newsreel.consumer.queries import Query, QueryError
from newsreel.consumer.runtime.failures import describe, trace
from newsreel.consumer.runtime.local_shard import LocalShard
from newsreel.consumer.runtime.progress import ShardMovedError
from newsreel.consumer.shard import Shard
from newsreel.consumer.spec import labels_with_id
from newsreel.formats.json.values import dumps
from newsreel.gateway.doors import Doorman
from newsreel.gateway.http.query_requests import (
    FORWARDED,
    FORWARDED_TO,
    MAX_SECONDS,
    QueryRequest,
    read_call,
    timeout_of,
)
from newsreel.gateway.http.replies import INERT, text
from newsreel.gateway.port.security import Security
from newsreel.model import errors
from newsreel.wire.auth.tokens import Capability, Claims

log = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 64 << 20
MAX_QUERIES = 4096
ALL_SHARDS = "*"
STAT = Query("", "/debug/stat", None, {}, frozenset())

_MISDIRECTED = 421
_RETRY_SECONDS = 0.05
_SHARDS_AT_ONCE = 32
_STATUS_ERRORS: dict[int, type[errors.NewsreelError]] = {
    401: errors.UnauthenticatedError,
    403: errors.ForbiddenError,
    404: ShardNotFoundError,
}


class QueryResult(NamedTuple):
    """`body` is JSON if the status is 200, and otherwise says what is wrong."""

    status: int
    body: bytes


class _Stat(msgspec.Struct):
    read_through: dict[str, int]
    publish_at: dict[str, int]


class QueryServer:
    def __init__(self, host: Host, doorman: Doorman, security: Security) -> None:
        self._host = host
        self._doorman = doorman
        self._credentials = security.credentials()
        self._queries = [STAT, *host.definition.queries]
        self._quoted_name = urllib.parse.quote(host.name)
        self._under_way = 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=MAX_QUERIES),
            timeout=aiohttp.ClientTimeout(connect=2.0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """The caller has checked the request's origin."""
        authorization = request.headers.get(hdrs.AUTHORIZATION)
        async with self._doorman.admit(authorization, Capability.READ) as claims:
            try:
                with self._place():
                    status, body = await self._serve(request, claims)
            except (QueryError, ShardNotFoundError, errors.TableNotFoundError) as error:
                status, body = _refusal(error)
        if status != 200:
            return text(status, body.decode(errors="replace").removesuffix("\n"))
        return web.Response(body=body + b"\n", content_type="application/json", headers=INERT)

    async def stat(
        self, id: str, offsets: Mapping[str, int], authorization: str | None
    ) -> tuple[dict[str, int], dict[str, int]]:
        """A shard's `read_through` and `publish_at`, once it has read through these offsets.

        The caller has checked the token. This waits for as long as it is left to.
        """
        pairs = [("after", f"{journal}:{offset}") for journal, offset in offsets.items()]
        target = f"{STAT.path}?{urllib.parse.urlencode([*pairs, ('timeout', MAX_SECONDS)])}"
        call = QueryRequest(STAT, target, {}, b"", list(offsets.items()), authorization)
        status, body = await self._ask(id, call)
        if status != 200:
            raise _STATUS_ERRORS.get(status, errors.UnavailableError)(body.decode(errors="replace"))
        stat = msgspec.json.decode(body, type=_Stat)
        return stat.read_through, stat.publish_at

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self._under_way >= MAX_QUERIES:
            raise errors.UnavailableError(f"{MAX_QUERIES} queries are under way. Try again soon.")
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    async def _serve(self, request: web.BaseRequest, claims: Claims) -> QueryResult:
        if request.headers.get(FORWARDED_TO, self._quoted_name) != self._quoted_name:
            return QueryResult(_MISDIRECTED, b"this process runs another application.")
        seconds, call = timeout_of(request), None
        try:
            async with asyncio.timeout(seconds):
                call = await read_call(request, self._queries)
                unnamed = call.shard == ALL_SHARDS or (call.shard is None and call.key is None)
                if unnamed and (None in call.after or not self._host.specs):
                    await self._host.defaults.complete()
                if call.shard == ALL_SHARDS:
                    return await self._ask_all(self._visible(claims), call)
                return await self._ask(await self._choose(call, claims), call)
        except TimeoutError:
            reasons = call.unreached.values() if call else ()
            reason = next(iter(reasons), "See the lag in `newsreel shards list`.")
            return QueryResult(504, f"no answer within {seconds:g} s. {reason}".encode())

    def _visible(self, claims: Claims) -> list[str]:
        rows = self._host.specs.items()
        return sorted(
            id
            for id, row in rows
            if claims.covers(labels_with_id(row.value)) and not row.value.disable
        )

    async def _choose(self, call: QueryRequest, claims: Claims) -> str:
        host, id = self._host, call.shard
        if id is None and call.key is not None:
            id = await host.defaults.shard_of(call.key)
        elif id is None:
            ids = self._visible(claims)
            if not ids:
                raise ShardNotFoundError(f"{host.name} has no shards yet.")
            if len(ids) > 1:
                raise QueryError(
                    f"{host.name} has {len(ids)} shards. Choose by ?key=KEY, by ?shard={ids[0]}, "
                    f"or all of them by ?shard={ALL_SHARDS}"
                )
            [id] = ids
        if id not in host.specs:
            await host.mirror.catch_up()
        if id not in host.specs or not claims.covers(labels_with_id(host.specs[id].value)):
            raise no_shard(id, self._visible(claims))
        return id

    async def _ask_all(self, ids: list[str], call: QueryRequest) -> QueryResult:
        answers: dict[str, msgspec.Raw] = {}
        size = 0
        for first in range(0, len(ids), _SHARDS_AT_ONCE):
            some = ids[first : first + _SHARDS_AT_ONCE]
            asked = [asyncio.ensure_future(self._ask(id, call)) for id in some]
            try:
                for id, (status, body) in zip(some, await asyncio.gather(*asked), strict=True):
                    if status != 200:
                        return QueryResult(status, f"shard {id}: ".encode() + body)
                    answers[id] = msgspec.Raw(body.rstrip())
                    _check_size(size := size + len(body))
            finally:
                for task in asked:
                    task.cancel()
        return QueryResult(200, msgspec.json.encode(answers))

    async def _ask(self, id: str, call: QueryRequest) -> QueryResult:
        """Queries change nothing, so one that meets a failover is simply asked again."""
        while True:
            primary = await self._host.locate(id)
            answer = None
            if isinstance(primary, LocalShard):
                with contextlib.suppress(ShardMovedError):
                    answer = await self._ask_here(primary, call)
            elif not call.forwarded:
                answer = await self._ask_there(id, primary, call)
            if answer is not None:
                return answer
            if call.forwarded:
                return QueryResult(_MISDIRECTED, b"this process is not that shard's primary.")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_here(self, local: LocalShard, call: QueryRequest) -> QueryResult:
        # How far a shard has got can be said whatever its state is of.
        if call.query is not STAT or call.after:
            await local.committed.reach(await local.admit(call.after, call.key))
        if call.query is STAT:
            await local.confirm()
            return QueryResult(
                200, msgspec.json.encode(_Stat(local.read_through, local.publish_at))
            )
        return await local.ask(lambda application, shard: _run(application, shard, call))

    async def _ask_there(self, id: str, member: Member, call: QueryRequest) -> QueryResult | None:
        # A process that is frozen or cut off never answers, but its lease runs out.
        waits = [
            asyncio.ensure_future(self._forward(id, member, call)),
            asyncio.ensure_future(self._host.until_deposed(id, member)),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            return waits[0].result() if waits[0].done() else None
        finally:
            for task in waits:
                task.cancel()

    async def _forward(self, id: str, member: Member, call: QueryRequest) -> QueryResult | None:
        headers = {FORWARDED: urllib.parse.quote(id), FORWARDED_TO: self._quoted_name}
        if call.authorization is not None:
            headers[hdrs.AUTHORIZATION] = call.authorization
        try:
            async with self._session.request(
                call.query.http_method,
                URL(member.url + call.target, encoded=True),
                data=call.body or None,
                headers=headers,
                allow_redirects=False,
                ssl=self._credentials.ssl_context() if member.url.startswith("https") else True,
            ) as response:
                answer = QueryResult(response.status, await response.read())
        except aiohttp.ClientSSLError as error:
            raise errors.UnavailableError(
                f"cannot reach the primary of {id!r} at {member.url}: {error}. Give each process "
                "a certificate for its own address, and the same --tls-ca-file."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            answer = QueryResult(_MISDIRECTED, describe(error).encode())
        if answer.status != _MISDIRECTED:
            call.unreached.pop(id, None)
            return answer
        call.unreached[id] = (
            f"The primary of {id!r}, {member.id}, did not answer at {member.url}: "
            f"{answer.body.decode(errors='replace').strip().rstrip('.')}. If it is alive, give it "
            "a --listen or --advertise address that the other processes can reach."
        )
        return None


def _run(application: Any, shard: Shard, call: QueryRequest) -> QueryResult:
    """On the shard's thread, where a cursor or generator that the query returns is read too."""
    try:
        value = getattr(application, call.query.method_name)(shard, **call.arguments)
        body = dumps(list(value) if isinstance(value, Iterator) else value)
        _check_size(len(body))
    except QueryError as error:
        return _refusal(error)
    except BaseException as error:
        reason = f"the query {call.query.method_name} raised {describe(error)}"
        log.warning("shard %s: %s\n%s", shard.id, reason, trace(error))
        return QueryResult(500, reason.encode())
    return QueryResult(200, body)


def _refusal(error: errors.NewsreelError) -> QueryResult:
    status = error.status if isinstance(error, QueryError) else 404
    return QueryResult(status, str(error).encode(errors="backslashreplace"))


def _check_size(size: int) -> None:
    if size > MAX_ANSWER_BYTES:
        raise QueryError(f"the answer is over {MAX_ANSWER_BYTES >> 20} MiB. Ask for less.", 507)
