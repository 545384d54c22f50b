"""What HTTP handlers share: plain-text answers, each error's status, and reading a request."""

import asyncio
from collections.abc import Collection

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from newsreel.gateway import upload
from newsreel.model import errors

# A journal holds anything, so no browser may run it, guess its type or lend it to another page.
INERT = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_BOOLEANS = {"true": True, "t": True, "1": True, "on": True, "": True}
_BOOLEANS |= {"false": False, "f": False, "0": False, "off": False}
# The first class that fits decides.
_STATUSES: dict[type[Exception], int] = {
    errors.LimitExceededError: 413,
    errors.InvalidInputError: 400,
    errors.UnauthenticatedError: 401,
    errors.NotAllowedError: 403,
    LookupError: 404,
    errors.ConflictError: 409,
    errors.HeadUnknownError: 409,
    errors.GapError: 410,
    errors.OffsetNotAvailableError: 416,
    errors.StoreError: 502,
    errors.UnavailableError: 503,
    errors.ClosedError: 503,
    errors.OutcomeUnknownError: 504,
    errors.DiskError: 507,
    errors.NewsreelError: 500,
}


class RefusedError(Exception):
    """A request that is wrong as HTTP, before any journal is involved."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}

    @property
    def response(self) -> web.Response:
        return text(self.status, str(self), self.headers)


def status_of(error: errors.NewsreelError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def error_headers(error: errors.NewsreelError) -> dict[str, str]:
    if isinstance(error, errors.OffsetNotAvailableError):
        return {"X-Write-Head": str(error.head)}
    return {"WWW-Authenticate": "Bearer"} if isinstance(error, errors.UnauthenticatedError) else {}


def error_response(error: errors.NewsreelError, prefix: str = "") -> web.Response:
    return text(status_of(error), f"{prefix}{error}", error_headers(error))


def check_parameters(
    request: web.BaseRequest, known: Collection[str], repeatable: Collection[str] = ()
) -> None:
    for key in request.query:
        if key not in known:
            takes = " and ".join(", ".join(known).rsplit(", ", 1)) or "none"
            raise errors.InvalidInputError(
                f"unknown parameter {key!r:.80}: {request.method} takes {takes}."
                + errors.suggestion(key, known)
            )
        if key not in repeatable and len(request.query.getall(key)) > 1:
            raise errors.InvalidInputError(f"the parameter {key!r} is repeated. Give it once.")


def as_boolean(name: str, given: str) -> bool:
    if given.lower() not in _BOOLEANS:
        raise errors.InvalidInputError(f"{name} {given!r:.80} is neither true nor false.")
    return _BOOLEANS[given.lower()]


async def invite_body(request: web.BaseRequest) -> None:
    """Answer a caller who waits for leave to send it."""
    if request.version >= HttpVersion11 and hdrs.EXPECT in request.headers:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0


async def receive_piece(request: web.BaseRequest, outcome: str = "") -> bytes:
    """More of the body; empty at its end. `outcome` goes after the cause of a refusal."""
    try:
        async with asyncio.timeout(upload.IDLE_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        cause = f"the request sent nothing for {upload.IDLE_SECONDS:g} s."
        raise RefusedError(408, cause + outcome) from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise RefusedError(400, f"the request broke off.{outcome}") from None


def text(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    body = f"{message}\n".encode(errors="backslashreplace")
    return web.Response(
        status=status,
        body=body,
        content_type="text/plain",
        charset="utf-8",
        headers=INERT | (headers or {}),
    )
