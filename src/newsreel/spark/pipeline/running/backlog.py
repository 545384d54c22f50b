"""Holding a watermark back, so that no row is late because of where a batch ended.

A time moves the watermark only once the query has read all the input that there was when it read
that time. A query that never catches up still gets there for each such time.
"""

from collections.abc import Callable, Mapping

Times = dict[int, int]


class Backlog:
    """Times are by the place of their watermark in the query. Offsets are by journal."""

    def __init__(self) -> None:
        self._released: Times = {}
        self._held: tuple[Mapping[str, int], Times] | None = None

    def released(
        self,
        latest: Times,
        offsets: Mapping[str, int],
        *,
        is_partial: bool,
        heads: Callable[[], Mapping[str, int]],
    ) -> Times:
        """The times that count after a batch which ends at `offsets`, of the `latest` so far."""
        if not is_partial:
            self._released, self._held = latest, None
            return latest
        if self._held is not None:
            ends, times = self._held
            if any(offset < ends.get(journal, 0) for journal, offset in offsets.items()):
                return self._released
            self._released = times
        self._held = (heads(), latest)
        return self._released


def later_of(one: Mapping[int, int], other: Mapping[int, int]) -> Times:
    return {**one, **{place: max(time, one.get(place, time)) for place, time in other.items()}}
