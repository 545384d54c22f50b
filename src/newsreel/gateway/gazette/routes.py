"""Our processes and routes in the shape that Gazette's clients check."""

from collections.abc import Iterable
from typing import NamedTuple

from newsreel.model.values import Location, Peer

_SHORTEST_ID_BYTES = 4


class ProcessId(NamedTuple):
    """The process that answers, and the id of its cluster."""

    cluster: str
    id: str
    zone: str


class Route(NamedTuple):
    """`members` are in Gazette's order. `primary` is a place among them, or -1."""

    members: list[Peer]
    primary: int


NO_ROUTE = Route([], -1)


def long_enough(id: str) -> str:
    """Gazette's clients refuse a whole answer if any id in it is too short."""
    return id if len(id.encode()) >= _SHORTEST_ID_BYTES else f"newsreel/{id}"


def make_route(members: Iterable[Peer], primary: str) -> Route:
    ordered = sorted(members, key=lambda member: (member.zone, long_enough(member.id)))
    places = (place for place, member in enumerate(ordered) if member.id == primary)
    return Route(ordered, next(places, -1))


def route_of(location: Location) -> Route:
    return make_route(location.route, location.primary)


def route_token(route: Route) -> str:
    """The route in protobuf's compact text form, as Gazette puts it in an HTTP header."""
    parts = [
        f"members:<zone:{_quoted(member.zone)} suffix:{_quoted(long_enough(member.id))} >"
        for member in route.members
    ]
    parts += [f"primary:{route.primary}"] if route.primary else []
    return " ".join(parts + [f"endpoints:{_quoted(member.url)}" for member in route.members])


def _quoted(text: str) -> str:
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'
