"""What an HTTP request to a consumer asks for: which query, of which shard, with what."""

import dataclasses
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

from aiohttp import hdrs, web

from newsreel.consumer.queries import RESERVED, Query, QueryError
from newsreel.gateway.http.replies import RefusedError
from newsreel.model.spec import _seconds

MAX_BODY_BYTES = 1 << 20
DEFAULT_SECONDS = 30.0
MAX_SECONDS = 3600.0
# It names the shard of a request that another process passed on, which must go no further.
FORWARDED = "X-Newsreel-Forwarded-Shard"
# The application that it is meant for. Another may have taken the port of a process that died.
FORWARDED_TO = "X-Newsreel-Forwarded-Application"


@dataclasses.dataclass(frozen=True)
class QueryRequest:
    """`target` is the path and query string as they came. `after` has None for "the heads".

    `key` is None if the caller named a shard. `unreached` says, for each shard, why the last try
    at passing the call on failed.
    """

    query: Query
    target: str
    arguments: dict[str, Any]
    body: bytes
    after: list[tuple[str, int] | None]
    authorization: str | None
    forwarded: bool = False
    shard: str | None = None
    key: object = None
    unreached: dict[str, str] = dataclasses.field(default_factory=dict)


async def read_call(request: web.BaseRequest, queries: Sequence[Query]) -> QueryRequest:
    query, in_path = _find(request, queries)
    given = request.query
    for name in given.keys() - {"after"}:
        if len(given.getall(name)) > 1 or (name in in_path and name not in RESERVED):
            raise QueryError(f"the parameter {name!r} is repeated. Give it once.")
    common = {name for name in RESERVED if name in in_path or name not in query.types}
    own = {name: value for name, value in given.items() if name not in common} | in_path
    body = await _body_of(request)
    arguments = query.arguments(own, body)
    return QueryRequest(
        query,
        request.rel_url.raw_path_qs,
        arguments,
        body,
        list(map(_after, given.getall("after", ()))),
        request.headers.get(hdrs.AUTHORIZATION),
        FORWARDED in request.headers,
        urllib.parse.unquote(request.headers.get(FORWARDED, "")) or given.get("shard"),
        None if "shard" in given else arguments.get(query.key or "", given.get("key")),
    )


def _find(request: web.BaseRequest, queries: Sequence[Query]) -> tuple[Query, dict[str, str]]:
    allowed = []
    for query in queries:
        if (values := query.match(request.rel_url.raw_path)) is not None:
            if query.http_method == request.method:
                return query, values
            allowed.append(query.http_method)
    if allowed:
        raise RefusedError(405, f"use {allowed[0]} here.", {"Allow": ", ".join(allowed)})
    paths = ", ".join(query.path for query in queries)
    raise RefusedError(404, f"there is no such query. There are {paths}.")


def _after(given: str) -> tuple[str, int] | None:
    if given == "head":
        return None
    if not (match := re.fullmatch(r"([^:]+):([0-9]{1,19})", given)):
        raise QueryError(f"after={given[:200]!r} is neither `head` nor JOURNAL:OFFSET.")
    return match[1], int(match[2])


def timeout_of(request: web.BaseRequest) -> float:
    given = request.query.get("timeout")
    if given is None:
        return DEFAULT_SECONDS
    return _seconds(f"{given}s" if given[-1:].isdigit() else given, 0.001, MAX_SECONDS)


async def _body_of(request: web.BaseRequest) -> bytes:
    body = b""
    try:
        while piece := await request.content.readany():
            if len(body := body + piece) > MAX_BODY_BYTES:
                raise QueryError(f"a query's body holds at most {MAX_BODY_BYTES:,} bytes.", 413)
    except (ConnectionError, web.RequestPayloadError):
        raise QueryError("the request broke off.") from None
    return body
