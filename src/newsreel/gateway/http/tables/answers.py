"""Answers and errors as JSON."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import hdrs, web

from newsreel.gateway.http.replies import INERT, RefusedError, error_headers, status_of
from newsreel.model.errors import NewsreelError, OffsetNotAvailableError, shortened

_PLACES = ("row", "line", "column", "journal")
_LONGEST_NAME = 1024


def json_response(body: bytes, status: int, headers: Mapping[str, str]) -> web.Response:
    return web.Response(
        status=status,
        body=body + b"\n",
        content_type="application/json",
        headers=INERT | {**headers},
    )


def status_for(error: NewsreelError | RefusedError) -> int:
    if isinstance(error, RefusedError):
        return error.status
    # No range was asked for: the table lacks rows that the position has passed.
    return 409 if isinstance(error, OffsetNotAvailableError) else status_of(error)


def error_json(error: NewsreelError | RefusedError) -> bytes:
    name = "InvalidInputError" if isinstance(error, RefusedError) else type(error).__name__
    fields: dict[str, Any] = {"error": name, "status": status_for(error)}
    fields["message"] = _encodable(shortened(error))
    for place in _PLACES:
        if value := getattr(error, place, None):
            fields[place] = _encodable(value[:_LONGEST_NAME]) if isinstance(value, str) else value
    return msgspec.json.encode(fields)


def error_response(error: NewsreelError | RefusedError, headers: Mapping[str, str]) -> web.Response:
    own = error.headers if isinstance(error, RefusedError) else error_headers(error)
    retry = {str(hdrs.RETRY_AFTER): "1"} if status_for(error) == 503 else {}
    return json_response(error_json(error), status_for(error), {**headers, **own, **retry})


def _encodable(text: str) -> str:
    """A message may quote half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()
