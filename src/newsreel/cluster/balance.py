"""Evening out replicas and primaries, by moves that keep every item's spread.

Members are numbers here, and a set of members is a bit mask.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence

Route = tuple[int, ...]
# Makes one move from the first member to the second, each time that it is advanced.
_Moves = Callable[[int, int], Iterator[bool]]


def tolerance(count: int) -> int:
    """How far below `count` another member may be. A move pauses an item: 3% is not worth it."""
    return max(1, count // 33)


class Routes:
    """Routes, indexed by member. Dicts stand in for sets, whose order differs between runs."""

    def __init__(
        self, zones: Sequence[Hashable], hosts: Sequence[Hashable], disks: Sequence[Hashable]
    ) -> None:
        self.zone_peers = _peers(zones)
        self.host_peers = _peers(hosts)
        self.disk_peers = _peers(disks)
        self.routes: dict[str, Route] = {}
        self.load = [0] * len(zones)
        self.primaries = [0] * len(zones)
        self.leads: list[dict[str, None]] = [{} for _ in zones]
        self.follows: list[dict[str, None]] = [{} for _ in zones]
        # Since settle(): the first route of each rerouted item, and those that lost their primary.
        self.before: dict[str, Route] = {}
        self.orphans: set[str] = set()
        self._allowed: dict[str, int] = {}

    def add(self, item: str, allowed: int, route: Route) -> None:
        self._allowed[item] = allowed
        self._link(item, route)

    def remove(self, item: str) -> None:
        if item in self.routes:
            self._unlink(item)
            del self.routes[item], self._allowed[item]
            self.before.pop(item, None)

    def reroute(self, item: str, route: Route) -> None:
        self.before.setdefault(item, self.routes[item])
        self._unlink(item)
        self._link(item, route)

    def settle(self) -> None:
        """Take the present routes as the ones in force, which it costs a move to change."""
        self.before = {}
        self.orphans = set()

    def is_newcomer(self, item: str, member: int) -> bool:
        return item in self.before and member not in self.before[item]

    def destinations(self, item: str, source: int) -> int:
        """The members that could take over `source`'s replica without narrowing the spread."""
        zones, hosts, taken = 0, 0, 1 << source
        for member in self.routes[item]:
            if member != source:
                taken |= self.disk_peers[member]
                zones |= self.zone_peers[member]
                hosts |= self.host_peers[member]
        if not zones >> source & 1:
            taken |= zones
        elif not hosts >> source & 1:
            taken |= hosts
        return self._allowed[item] & ~taken

    def _link(self, item: str, route: Route) -> None:
        self.routes[item] = route
        index = self.leads
        for member in route:
            self.load[member] += 1
            index[member][item] = None
            index = self.follows
        if route:
            self.primaries[route[0]] += 1

    def _unlink(self, item: str) -> None:
        route = self.routes[item]
        index = self.leads
        for member in route:
            self.load[member] -= 1
            del index[member][item]
            index = self.follows
        if route:
            self.primaries[route[0]] -= 1


def _peers(groups: Sequence[Hashable]) -> list[int]:
    masks: dict[Hashable, int] = {}
    for member, group in enumerate(groups):
        masks[group] = masks.get(group, 0) | 1 << member
    return [masks[group] for group in groups]


def balance(placed: Routes) -> None:
    """Make moves, cheapest kind first, until none helps.

    This ends, as each move lowers the sum of squared loads, or else that of squared primaries.
    It ends only after a pass that found nothing, so balancing the result again changes nothing.
    """
    moved = True
    while moved:
        search = _Search(placed)
        moved = any(
            [
                _level(placed.load, search.redirect_new_replicas),
                _level(placed.load, search.move_replicas),
                _level(placed.primaries, search.promote_in_changed_routes),
                _level(placed.primaries, search.promote),
            ]
        ) or _level(placed.primaries, search.trade_replicas)


def _level(counts: list[int], moves: _Moves) -> bool:
    """Move from the highest count to the lowest that can take it, while that narrows a gap."""
    streams = functools.cache(moves)
    blocked: set[tuple[int, int]] = set()
    moved = False
    while True:
        for pair in _uneven_pairs(counts):
            if pair not in blocked:
                if next(streams(*pair), False):
                    moved = True
                    break
                blocked.add(pair)
        else:
            return moved


def _uneven_pairs(counts: list[int]) -> Iterator[tuple[int, int]]:
    ascending = sorted(range(len(counts)), key=counts.__getitem__)
    for source in reversed(ascending):
        floor = counts[source] - tolerance(counts[source])
        for target in ascending:
            if counts[target] >= floor:
                break
            yield source, target


class _Search:
    """The kinds of move, for one pass. What it remembers may go stale; the next pass sees that."""

    def __init__(self, placed: Routes) -> None:
        self._placed = placed
        self._reach: dict[tuple[int, bool], int] = {}
        self._newcomers: dict[int, list[str]] = {}

    def redirect_new_replicas(self, source: int, target: int) -> Iterator[bool]:
        """Send elsewhere a replica that is not in force yet, which costs nothing."""
        placed = self._placed
        if source not in self._newcomers:
            held = (*placed.follows[source], *placed.leads[source])
            self._newcomers[source] = [item for item in held if placed.is_newcomer(item, source)]
        reaches = (self._reaches(source, target, lead=lead) for lead in (False, True))
        if self._newcomers[source] and any(reaches):
            for item in self._newcomers[source]:
                if self._can_move(item, source, target):
                    yield self._move(item, source, target)

    def move_replicas(self, source: int, target: int) -> Iterator[bool]:
        primaries = self._placed.primaries
        fair_share = sum(primaries) / len(primaries)
        led = self._movable(source, target, lead=True)
        followed = self._movable(source, target, lead=False)
        while True:
            # Where the source has a primary to spare too, one move serves both ends.
            wants_primary = primaries[source] > max(fair_share, primaries[target] + 1)
            either = (led, followed) if wants_primary else (followed, led)
            item = next(itertools.chain(*either), None)
            if item is None:
                return
            yield self._move(item, source, target)

    def promote_in_changed_routes(self, source: int, target: int) -> Iterator[bool]:
        placed = self._placed
        for item in self._shared(source, target):
            if item in placed.before and not self._is_unprepared(item, target):
                yield self._promote(item, target)

    def promote(self, source: int, target: int) -> Iterator[bool]:
        for item in self._shared(source, target):
            if not self._is_unprepared(item, target):
                yield self._promote(item, target)
        for item in self._shared(source, target):
            yield self._promote(item, target)

    def trade_replicas(self, source: int, target: int) -> Iterator[bool]:
        """Move a primary between members that share no route, and a plain replica back."""
        load = self._placed.load
        returns = self._movable(target, source, lead=False)
        for item in self._movable(source, target, lead=True):
            if load[source] <= load[target]:
                returned = next(returns, None)
                if returned is None:
                    return
                self._move(returned, target, source)
            yield self._move(item, source, target)

    def _is_unprepared(self, item: str, member: int) -> bool:
        # A survivor already holds the tail of an item whose primary is gone.
        return item in self._placed.orphans and self._placed.is_newcomer(item, member)

    def _shared(self, source: int, target: int) -> Iterator[str]:
        led, followed = self._placed.leads[source], self._placed.follows[target]
        for item in sorted(led.keys() & followed.keys()):
            if item in led and item in followed:
                yield item

    def _movable(self, source: int, target: int, *, lead: bool) -> Iterator[str]:
        placed = self._placed
        if not self._reaches(source, target, lead=lead):
            return
        held = (placed.leads if lead else placed.follows)[source]
        # Routes that are changing already come last, so that they keep their survivors.
        for item in sorted(held, key=placed.before.__contains__):
            if item in held and self._can_move(item, source, target):
                yield item

    def _reaches(self, source: int, target: int, *, lead: bool) -> bool:
        """Uneven zones leave gaps that no move can close. This finds that in one scan a member."""
        if (source, lead) not in self._reach:
            placed = self._placed
            held = (placed.leads if lead else placed.follows)[source]
            masks = (placed.destinations(item, source) for item in held)
            self._reach[source, lead] = functools.reduce(operator.or_, masks, 0)
        return bool(self._reach[source, lead] >> target & 1)

    def _can_move(self, item: str, source: int, target: int) -> bool:
        placed = self._placed
        return source in placed.routes[item] and bool(
            placed.destinations(item, source) >> target & 1
        )

    def _move(self, item: str, source: int, target: int) -> bool:
        route = self._placed.routes[item]
        self._placed.reroute(item, tuple([target if each == source else each for each in route]))
        return True

    def _promote(self, item: str, member: int) -> bool:
        others = [each for each in self._placed.routes[item] if each != member]
        self._placed.reroute(item, (member, *others))
        return True
