"""Which members hold which items. Pure: the same input always gives the same routes.

In order of importance:

1. An item has as many replicas as it wants and members allow, over as many zones as possible,
   and then as many hosts. No two are on one disk.
2. Members hold about as many replicas as each other, and then about as many primaries.
3. Routes change as little as possible.
"""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from newsreel.cluster.balance import Routes, balance

__all__ = ["Placement", "Site", "Want", "solve"]

# Ties between equally loaded members are broken in one of this many orders, chosen by the item's
# name. With a single order members would always have the same partners, and a dead member's
# primaries would all fall on those few.
_TIE_ORDERS = 256


class Want(msgspec.Struct, frozen=True, gc=False):
    """How many replicas an item wants, and the zones that they may be in (empty: any)."""

    replicas: int
    zones: tuple[str, ...] = ()


class Site(msgspec.Struct, frozen=True, gc=False):
    """Where a member runs. One with no `disk` shares its own with nobody."""

    zone: str
    host: str
    disk: str = ""


def solve(
    sites: Mapping[str, Site], wants: Mapping[str, Want], current: Mapping[str, Sequence[str]]
) -> dict[str, tuple[str, ...]]:
    """Each wanted item's members, primary first, given the members and the routes of today."""
    placement = Placement(sites)
    placement.place(wants, current)
    placement.balance()
    return {item: placement.route(item) for item in wants}


class _Pool:
    """The members that one kind of item may use, and the spread that they allow it."""

    def __init__(self, placed: Routes, members: list[int], replicas: int) -> None:
        self._placed = placed
        self._levels = placed.zone_peers, placed.host_peers, placed.disk_peers
        self.members = members
        self.mask = sum(1 << member for member in members)
        self.replicas = min(replicas, self._spread(members)[-1])
        self._best_spread = tuple(min(self.replicas, count) for count in self._spread(members))
        self._orders: dict[int, list[int]] = {}

    def is_satisfied_by(self, route: Sequence[int]) -> bool:
        return len(route) == self.replicas and self._spread(route) == self._best_spread

    def least_loaded_first(self, item: str) -> list[int]:
        seed = zlib.crc32(item.encode()) % _TIE_ORDERS
        if seed not in self._orders:
            self._orders[seed] = sorted(self.members, key=functools.partial(_rank, seed))
        return sorted(self._orders[seed], key=self._placed.load.__getitem__)

    def choose(self, candidates: list[int]) -> list[int]:
        """The earliest candidates that give the best spread."""
        chosen: list[int] = []
        for peers, count in zip(self._levels, self._best_spread, strict=True):
            covered = 0
            for member in chosen:
                covered |= peers[member]
            for member in candidates:
                if len(chosen) >= count:
                    break
                if not covered >> member & 1:
                    chosen.append(member)
                    covered |= peers[member]
        return chosen

    def _spread(self, members: Sequence[int]) -> tuple[int, ...]:
        """How many zones, hosts and disks they are in."""
        return tuple([len({peers[each] for each in members}) for peers in self._levels])


def _rank(seed: int, member: int) -> bytes:
    return hashlib.blake2b(b"%d/%d" % (seed, member), digest_size=8).digest()


class Placement:
    """Routes over a fixed set of members. Placing or removing an item costs only that item."""

    def __init__(self, sites: Mapping[str, Site]) -> None:
        self.sites = dict(sites)
        self._ids = sorted(sites)
        self._numbers = {member: number for number, member in enumerate(self._ids)}
        ordered = [sites[member] for member in self._ids]
        self._placed = Routes(
            zones=[site.zone for site in ordered],
            hosts=[(site.zone, site.host) for site in ordered],
            disks=[site if site.disk else number for number, site in enumerate(ordered)],
        )
        self._pools: dict[Want, _Pool] = {}

    def route(self, item: str) -> tuple[str, ...]:
        """Primary first. It is empty for an unknown item, and for one that no member may hold."""
        return tuple([self._ids[member] for member in self._placed.routes.get(item, ())])

    def remove(self, items: Iterable[str]) -> None:
        for item in items:
            self._placed.remove(item)

    def place(self, wants: Mapping[str, Want], current: Mapping[str, Sequence[str]]) -> None:
        """Give these items valid routes, keeping what it can of their current ones."""
        placed, numbers = self._placed, self._numbers
        self.remove(wants)
        placed.settle()
        unsatisfied = []
        for item in sorted(wants):
            pool = self._pool(wants[item])
            before = current.get(item, ())
            live = [numbers[member] for member in dict.fromkeys(before) if member in numbers]
            kept = tuple([member for member in live if pool.mask >> member & 1])
            placed.add(item, pool.mask, kept)
            orphaned = bool(kept) and self._ids[kept[0]] != before[0]
            if orphaned or not pool.is_satisfied_by(kept):
                unsatisfied.append((item, pool, orphaned))
        # Items with the least choice go first, and the others even out what those leave.
        unsatisfied.sort(key=lambda each: (len(each[1].members), -each[1].replicas))
        for item, pool, orphaned in unsatisfied:
            self._complete(item, pool, orphaned)

    def balance(self) -> list[str]:
        """Even out replicas and primaries. Returns the items whose routes may have changed."""
        balance(self._placed)
        changed = list(self._placed.before)
        self._placed.settle()
        return changed

    def _pool(self, want: Want) -> _Pool:
        if want not in self._pools:
            members = [
                number
                for member, number in self._numbers.items()
                if not want.zones or self.sites[member].zone in want.zones
            ]
            self._pools[want] = _Pool(self._placed, members, want.replicas)
        return self._pools[want]

    def _complete(self, item: str, pool: _Pool, orphaned: bool) -> None:
        placed = self._placed
        kept = placed.routes[item]
        placed.reroute(item, ())
        if not pool.replicas:
            return
        candidates = pool.least_loaded_first(item)
        survivors = sorted(kept, key=placed.load.__getitem__)
        if kept and not orphaned:
            primary = kept[0]
        else:
            primary = min(survivors or candidates, key=placed.primaries.__getitem__)
        placed.reroute(item, tuple(pool.choose([primary, *survivors, *candidates])))
        if orphaned:
            placed.orphans.add(item)
