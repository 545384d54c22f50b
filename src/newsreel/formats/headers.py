"""A record's headers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from newsreel.formats.errors import RecordError

Value: TypeAlias = str | bytes | None
HeadersLike: TypeAlias = Mapping[str, Value] | Sequence[tuple[str, Value]]


class Headers(Mapping[str, Value]):
    """Names with their values, in order. It never changes.

    A name may repeat. `headers[name]` is then its last value, while `get_all`, `items`, `values`,
    iteration and `len` leave nothing out.
    """

    __slots__ = ("_pairs",)

    def __init__(self, headers: HeadersLike = ()) -> None:
        self._pairs = pairs_of(headers)

    def __getitem__(self, name: str) -> Value:
        for one, value in reversed(self._pairs):
            if one == name:
                return value
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def get_all(self, name: str) -> list[Value]:
        """Every value of that name, in order."""
        return [value for one, value in self._pairs if one == name]

    def items(self) -> list[tuple[str, Value]]:  # type: ignore[override]
        return list(self._pairs)

    def values(self) -> list[Value]:  # type: ignore[override]
        return [value for _, value in self._pairs]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Headers):
            return self._pairs == other._pairs
        if isinstance(other, list | tuple):
            return self._pairs == tuple(other)
        if isinstance(other, Mapping):
            return len(self) == len(other) and dict(self._pairs) == dict(other)
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self._pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Headers, (self._pairs,)

    def __repr__(self) -> str:
        return f"Headers({self.items()!r})"


def checked_headers(pairs: tuple[tuple[str, Value], ...]) -> Headers:
    """For a reader, whose decoder has checked them."""
    headers = object.__new__(Headers)
    headers._pairs = pairs
    return headers


def pairs_of(headers: Any) -> tuple[tuple[str, Value], ...]:
    """Raises RecordError unless they are what `publish` takes as headers."""
    if hasattr(headers, "items"):
        headers = headers.items()
    elif isinstance(headers, str | bytes) or not isinstance(headers, Collection):
        raise RecordError(f"headers are a dict or a list of pairs, not {headers!r:.80}.")
    return tuple(map(_pair, headers))


def _pair(pair: Any) -> tuple[str, Value]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise RecordError(f"a header is a pair of a name and a value, not {pair!r:.80}.")
    name, value = pair
    if not isinstance(name, str):
        raise RecordError(f"a header's name is text, not {name!r:.80}.")
    if value is None or isinstance(value, (str, bytes)):
        return name, value
    if isinstance(value, bytearray | memoryview):
        return name, bytes(value)
    raise RecordError(
        f"the header {name!r:.80} takes text or bytes, not {value!r:.80}. Convert it, as by str()."
    )


NO_HEADERS = Headers()
