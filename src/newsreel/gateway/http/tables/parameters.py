"""What a request's query and headers ask of a table."""

import re
import urllib.parse
from collections.abc import Collection
from typing import NamedTuple

from aiohttp import hdrs, web

from newsreel.gateway.http.replies import RefusedError, as_boolean, check_parameters
from newsreel.gateway.http.tables.positions import FINAL, TablePosition, as_time
from newsreel.messages.options import Last, Start
from newsreel.model.errors import InvalidInputError
from newsreel.model.units import unix_micros

EVENT_STREAM = "text/event-stream"
IDEMPOTENCY_KEY = "Idempotency-Key"
MAX_IDEMPOTENCY_KEY = 255
STARTS = ("since", "last", "position")
READ_PARAMETERS = (*STARTS, "follow", "metadata", "bad_records", "skip_gaps", "token")
POST_PARAMETERS = ("key", "header", "metadata")

_NOT_JSON = ("multipart/", "text/csv", "text/tab-separated-values")
_SPACED_OFFSET = re.compile(r"(?<=:\d\d)(\.\d+)? (?=\d\d(:?\d\d)?$)")


class Post(NamedTuple):
    key: str | None
    headers: tuple[tuple[str, str], ...]
    metadata: bool
    idempotency_key: str | None
    charset: str | None


class Read(NamedTuple):
    """It `is_over` if it only asks again for an event stream that has ended."""

    start: Start | TablePosition
    follow: bool
    metadata: bool
    as_events: bool
    skip_bad_records: bool
    skip_gaps: bool
    is_over: bool


def post_of(request: web.BaseRequest) -> Post:
    check_parameters(request, POST_PARAMETERS, repeatable=("header",))
    try:
        # aiohttp would put U+FFFD in a key, in place of what it cannot decode.
        urllib.parse.unquote(request.rel_url.raw_query_string, errors="strict").encode()
    except UnicodeError:
        raise InvalidInputError("the URL's parameters are not UTF-8. Encode them so.") from None
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip"):
        message = f"the encoding {encoding!r:.40} is not supported. Send gzip, or none."
        raise RefusedError(415, message, {hdrs.ACCEPT_ENCODING: "gzip"})
    # Any other type is taken for JSON, since curl and browsers name a wrong one by default.
    if request.content_type.startswith(_NOT_JSON):
        raise RefusedError(
            415,
            f"the body must be JSON, and not {request.content_type:.40}. With curl, send it by "
            "--data-binary. Load CSV with `newsreel ingest`.",
        )
    post = Post(
        request.query.get("key"),
        tuple(map(_header, request.query.getall("header", ()))),
        _flag(request, "metadata"),
        _idempotency_key(request.headers.getall(IDEMPOTENCY_KEY, ())),
        request.charset,
    )
    if post.metadata and (post.key is not None or post.headers):
        raise InvalidInputError(
            "with metadata=true, each row has its `key` and `headers`. Leave them out of the URL."
        )
    return post


def read_of(request: web.BaseRequest) -> Read:
    check_parameters(request, READ_PARAMETERS)
    query = request.query
    if len(given := [name for name in STARTS if name in query]) > 1:
        raise InvalidInputError(f"{given[0]} and {given[1]} both say where to start. Give one.")
    if (bad_records := query.get("bad_records", "fail")) not in ("fail", "skip"):
        raise InvalidInputError(f"bad_records {bad_records!r:.80} is neither fail nor skip.")
    as_events, last_id = wants_events(request), request.headers.get("Last-Event-ID", "")
    start: Start | TablePosition = query.get("since", "beginning")
    # EventSource asks again with the URL that it began with.
    if last_id or "position" in query:
        start = TablePosition.parse(last_id or query["position"])
    elif "last" in query:
        if not re.fullmatch("[0-9]{1,18}", query["last"]):
            raise InvalidInputError(f"last {query['last']!r:.80} is not a whole number from 0 up.")
        start = Last(int(query["last"]))
    elif start not in ("beginning", "head"):
        # In a URL, a bare + is a space.
        start = as_time(unix_micros("since", _SPACED_OFFSET.sub(r"\1+", query["since"])))
    return Read(
        start,
        follow=_flag(request, "follow", as_events),
        metadata=_flag(request, "metadata"),
        as_events=as_events,
        skip_bad_records=bad_records == "skip",
        skip_gaps=_flag(request, "skip_gaps"),
        is_over=as_events and last_id.endswith(FINAL),
    )


def wants_events(request: web.BaseRequest) -> bool:
    return EVENT_STREAM in request.headers.get(hdrs.ACCEPT, "").lower()


def _flag(request: web.BaseRequest, name: str, default: bool = False) -> bool:
    return as_boolean(name, request.query[name]) if name in request.query else default


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (name and colon):
        raise InvalidInputError(f"header {text!r:.80} is not NAME:VALUE.")
    return name, value


def _idempotency_key(given: Collection[str]) -> str | None:
    if not given:
        return None
    # The IETF's draft puts it in quotes, and most clients do not.
    key, *others = (re.sub(r'^"(.*)"$', r"\1", one) for one in given)
    if others or not re.fullmatch(f"[ -~]{{1,{MAX_IDEMPOTENCY_KEY}}}", key):
        raise InvalidInputError(
            f"give one {IDEMPOTENCY_KEY}, of 1 to {MAX_IDEMPOTENCY_KEY} printable ASCII "
            "characters, such as a UUID."
        )
    return key
