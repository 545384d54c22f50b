"""The elected member's job: keep the assignments in the keyspace equal to a good placement."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping

import msgspec

from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Delete, Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Membership
from newsreel.cluster.placement import Placement, Site, Want
from newsreel.model import envelope
from newsreel.model.errors import DiskError, UnavailableError

__all__ = ["Allocator", "Assignment", "Want"]

log = logging.getLogger(__name__)

# Placing more items than this at once goes to a thread, so that the loop keeps serving.
_MAX_INLINE_ITEMS = 128
# Items are placed one by one as they come. What unevenness that leaves is mended this much later.
_BALANCE_DELAY_SECONDS = 1.0
# When etcd drops every lease at once, or all members restart, the first one back would take
# everything and then hand most of it back. So it gives the others this long.
_REUNION_SECONDS = 1.0
_RETRY_SECONDS = 0.25
# A route that only loses a dead follower works without being rewritten. In a large failover,
# such routes leave etcd and the members to the takeovers for this long.
_MAX_PROMPT_TRIMS = 512
_TRIM_DELAY_SECONDS = 5.0


class Assignment(msgspec.Struct, frozen=True, gc=False):
    """The members that should hold an item, primary first."""

    members: tuple[str, ...]


class Allocator:
    """Every member runs one; only that of the oldest member acts.

    Its transactions expect its own member key. No younger member is elected while that key
    stands, so two allocators never both write.
    """

    def __init__(
        self, mirror: Mirror, membership: Membership, wanted: Callable[[], Mapping[str, Want]]
    ) -> None:
        self.assignments = mirror.key_range(f"assignments/{membership.role}/", Assignment)
        self._mirror = mirror
        self._env = mirror.env
        self._membership = membership
        self._wanted = wanted
        self._woken = asyncio.Event()
        self._all_in_doubt = True
        self._in_doubt: dict[str, None] = {}
        self._wants: dict[str, Want] = {}
        self._placement: Placement | None = None
        self._due_at: float | None = None
        self._joined_at = self._env.monotonic()
        self._process_joined: tuple[str, int] | None = None
        # Items whose keys may differ from the placement. Those that lack a member go first.
        self._repairs: dict[str, None] = {}
        self._moves: dict[str, None] = {}
        self._trims: dict[str, None] = {}
        self._trims_at = 0.0
        membership.members.on_change(self._on_member_change)
        self.assignments.on_change(self._on_assignment_change)

    @property
    def wants(self) -> Mapping[str, Want]:
        return self._wanted()

    def wake(self, item: str | None = None) -> None:
        """Say that `wanted()` may have changed. Naming the item spares a look at all the others."""
        if item is None:
            self._all_in_doubt = True
        else:
            self._in_doubt[item] = None
        self._woken.set()

    async def run(self) -> None:
        failing = False
        while True:
            self._woken.clear()
            try:
                await self._step()
                failing = False
            except (UnavailableError, DiskError) as error:
                if not failing:
                    log.warning("cannot write assignments, and will keep trying: %s", error)
                failing = True
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await self._rest()

    def _on_member_change(self, name: str) -> None:
        membership = self._membership
        if name == membership.member.id and (row := membership.members.get(name)):
            # A member rewrites its key to report on its health too, and that is no new start.
            joined = (self._mirror.history, row.create_revision)
            if joined != self._process_joined and not row.value.draining:
                self._joined_at, self._process_joined = self._env.monotonic(), joined
        placement = self._placement
        if placement is None or not membership.oldest or placement.sites != self._sites():
            self._placement = None
        else:
            # Those that nobody else can take may have lost a member.
            self._moves.update(dict.fromkeys(self.assignments))
        self._woken.set()

    def _sites(self) -> dict[str, Site]:
        staying = [row.value for row in self._membership.members.values() if not row.value.draining]
        sick = self._membership.sick
        # Where all are sick, they may at least serve reads.
        healthy = [member for member in staying if member.id not in sick] or staying
        return {one.id: Site(one.zone, one.host, one.disk) for one in healthy}

    def _on_assignment_change(self, item: str) -> None:
        # Mostly our own write, but it may be an operator's, or one that we had given up on.
        if self._membership.oldest:
            self._moves[item] = None
            self._woken.set()

    async def _rest(self) -> None:
        if self._repairs or self._moves:
            await asyncio.sleep(0)
            return
        times = [at for at in (self._due_at, self._trims_at if self._trims else None) if at]
        delay = min(times) - self._env.monotonic() if times else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await self._woken.wait()

    async def _step(self) -> None:
        if self._placement is None:
            await self._start_over()
        elif self._all_in_doubt or self._in_doubt:
            await self._follow_wants(self._placement)
        elif self._due_at is not None and self._due_at <= self._env.monotonic():
            self._due_at = None
            self._moves.update(dict.fromkeys(await asyncio.to_thread(self._placement.balance)))
        if self._trims and self._trims_at <= self._env.monotonic():
            self._moves, self._trims = self._moves | self._trims, {}
        # The members may have changed while a thread worked.
        if self._placement is not None:
            await self._write_some(self._placement)

    async def _start_over(self) -> None:
        self._repairs, self._moves, self._wants, self._due_at = {}, {}, {}, None
        self._all_in_doubt, self._in_doubt, self._trims = True, {}, {}
        sites = self._sites()
        if not sites or not self._membership.oldest:
            return
        reunion_ends = self._joined_at + _REUNION_SECONDS
        if self._env.monotonic() < reunion_ends and self._misses_a_member():
            self._due_at = reunion_ends
            return
        self._placement = Placement(sites)
        self._moves = dict.fromkeys(self.assignments)
        self._trims_at = self._env.monotonic() + _TRIM_DELAY_SECONDS
        await self._follow_wants(self._placement)

    def _misses_a_member(self) -> bool:
        assigned = {member for row in self.assignments.values() for member in row.value.members}
        return not assigned <= self._membership.members.keys()

    async def _follow_wants(self, placement: Placement) -> None:
        old, new = self._wants, self._wanted()
        items = {**old, **new} if self._all_in_doubt else self._in_doubt
        self._all_in_doubt, self._in_doubt = False, {}
        changed = {item: new[item] for item in items if item in new and old.get(item) != new[item]}
        gone = [item for item in items if item in old and item not in new]
        old.update(changed)
        for item in gone:
            del old[item]
        current = {item: self._assigned(item) for item in changed}

        def solve(*, balance: bool) -> tuple[list[str], list[str]]:
            placement.remove(gone)
            placement.place(changed, current)
            moved = placement.balance() if balance else []
            return _repairs(placement, current), [*gone, *changed, *moved]

        if len(changed) + len(gone) > _MAX_INLINE_ITEMS:
            repairs, moves = await asyncio.to_thread(solve, balance=True)
        else:
            repairs, moves = solve(balance=len(new) <= _MAX_INLINE_ITEMS)
            if moves and self._due_at is None:
                self._due_at = self._env.monotonic() + _BALANCE_DELAY_SECONDS
        self._repairs.update(dict.fromkeys(repairs))
        self._moves.update(dict.fromkeys(moves))

    async def _write_some(self, placement: Placement) -> None:
        # Repairs never wait in a transaction for mere moves to be looked through.
        queue = self._repairs or self._moves
        items, operations = [], []
        many = len(self._wants) > _MAX_PROMPT_TRIMS and self._env.monotonic() < self._trims_at
        for item in itertools.islice(queue, 8 * MAX_TRANSACTION_OPERATIONS):
            items.append(item)
            if many and self._is_trim(placement, item):
                self._trims[item] = None
            elif operation := self._operation(placement, item):
                operations.append(operation)
                if len(operations) == MAX_TRANSACTION_OPERATIONS:
                    break
        for item in items:
            del queue[item]
        if operations:
            try:
                await self._commit(operations)
            except (UnavailableError, DiskError):
                queue.update(dict.fromkeys(items))
                raise

    async def _commit(self, operations: list[Put | Delete]) -> None:
        membership = self._membership
        guard = {membership.key: membership.members.revision(membership.member.id)}
        revision = await self._mirror.keyspace.transact(guard, operations)
        if revision is None:
            self._placement = None
            self._woken.set()
            await self._mirror.catch_up()
        else:
            await self._mirror.reach(revision)

    def _operation(self, placement: Placement, item: str) -> Put | Delete | None:
        # What a later release wrote is not ours to replace.
        if item in self.assignments.unreadable:
            return None
        route = placement.route(item) or self._last_resort(item)
        if route == self._assigned(item):
            return None
        key = self.assignments.key(item)
        return Put(key, envelope.encode(Assignment(route))) if route else Delete(key)

    def _is_trim(self, placement: Placement, item: str) -> bool:
        old, new, members = self._assigned(item), placement.route(item), self._membership.members
        live = [member for member in old if member in members]
        return 1 < len(live) < len(old) and new[:1] == old[:1] and set(new) == set(live)

    def _assigned(self, item: str) -> tuple[str, ...]:
        row = self.assignments.get(item)
        return row.value.members if row else ()

    def _last_resort(self, item: str) -> tuple[str, ...]:
        """An item with nowhere to go stays on its draining or sick members while they live."""
        want, members = self._wants.get(item, Want(0)), self._membership.members
        live = [members[each].value for each in self._assigned(item) if each in members]
        allowed = [each.id for each in live if not want.zones or each.zone in want.zones]
        return tuple(allowed[: want.replicas])


def _repairs(placement: Placement, current: Mapping[str, Iterable[str]]) -> list[str]:
    """The items that are new, or assigned to a member that is dead, draining or sick."""
    live = set(placement.sites)
    return [item for item, route in current.items() if not route or not live.issuperset(route)]
