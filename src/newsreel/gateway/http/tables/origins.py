"""What lets a web page use tables: the operator's list of origins, and a token in the URL."""

from aiohttp import hdrs, web

from newsreel.gateway.http.tables.parameters import IDEMPOTENCY_KEY, wants_events
from newsreel.model.errors import ForbiddenError, InvalidInputError
from newsreel.wire.auth.tokens import Capability, Claims

POSITION_HEADER = "Newsreel-Position"
REPLAYED_HEADER = "Idempotent-Replayed"
MAX_URL_TOKEN_SECONDS = 3600
_CLOCK_SKEW_SECONDS = 60

PREFLIGHT: dict[str, str] = {
    hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
    hdrs.ACCESS_CONTROL_ALLOW_HEADERS: (
        f"Authorization, Content-Type, Content-Encoding, {IDEMPOTENCY_KEY}, Last-Event-ID, "
        "Cache-Control"
    ),
    hdrs.ACCESS_CONTROL_MAX_AGE: "600",
}


def lent_to(origin: str | None) -> dict[str, str]:
    """The headers that let a page of an origin, which was checked, read an answer."""
    if origin is None:
        return {}
    return {
        hdrs.ACCESS_CONTROL_ALLOW_ORIGIN: origin,
        hdrs.ACCESS_CONTROL_EXPOSE_HEADERS: f"{POSITION_HEADER}, {REPLAYED_HEADER}, Retry-After",
        hdrs.VARY: hdrs.ORIGIN,
    }


def authorization_of(request: web.BaseRequest) -> str | None:
    """EventSource can send no header, so an event stream also takes a token in its URL."""
    header, token = request.headers.get(hdrs.AUTHORIZATION), request.query.get("token")
    if token is None:
        return header
    if header is not None or not wants_events(request):
        raise InvalidInputError(
            "a token in the URL is only for an EventSource. Send it once, as "
            "'Authorization: Bearer TOKEN'."
        )
    return f"Bearer {token}"


def check_url_token(claims: Claims) -> None:
    """Proxies log URLs, so such a token must be good for little, and not for long."""
    is_brief = claims.seconds_left <= MAX_URL_TOKEN_SECONDS + _CLOCK_SKEW_SECONDS
    only_reads = not claims.capabilities & ~(Capability.LIST | Capability.READ)
    if not (is_brief and only_reads and claims.selector.include):
        raise ForbiddenError(
            "a token in a URL may only list and read, must have a selector, and must expire "
            "within an hour. Make one with `newsreel tokens create --table NAME --ttl 1h`."
        )
