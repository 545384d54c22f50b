"""Who is in the cluster: each process keeps one key alive with a lease, and says who is sick."""

import asyncio
import collections
import contextlib
import logging
import math
from collections.abc import Iterable

import msgspec

from newsreel.cluster.keyspace.base import Entry, LeaseExpiredError, Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.model import envelope
from newsreel.model.errors import DiskError, InvalidInputError, NewerFormatError, UnavailableError

__all__ = ["DuplicateMemberError", "Member", "Membership"]

log = logging.getLogger(__name__)

# etcd rounds a lease up to whole seconds, at least two, and looks for expired ones twice a second.
_EXPIRY_MARGIN_SECONDS = 2.0
_RETRY_SECONDS = 0.1


class DuplicateMemberError(InvalidInputError):
    """Another live process has this member's id."""


class Member(msgspec.Struct, frozen=True):
    """`folder` is the random id of its data folder; `process` is new at every start.

    The workers of one `serve` have the same `disk`, and together are good for one replica.
    `fault` is what it finds wrong with itself. `cannot_reach` has the ids of silent members.
    A broker that `knows_tables` holds appends to their records, as release 0.1.0 did not.
    One that `coordinates` knows the internal journals.
    """

    id: str
    zone: str
    host: str
    url: str
    folder: str
    process: str
    draining: bool = False
    disk: str = ""
    fault: str = ""
    cannot_reach: tuple[str, ...] = ()
    knows_tables: bool = False
    coordinates: bool = False

    @property
    def disk_id(self) -> str:
        return self.disk or self.id


class Membership:
    """This process's place among the members of a role. The mirror must be running to join.

    A member whose record is of a newer format keeps its id and its place in the election. Its
    address cannot be read, so it is not among `members`, and this release gives it no work.
    """

    def __init__(self, mirror: Mirror, role: str, member: Member, ttl_seconds: float) -> None:
        self.role = role
        self.member = member
        self.members = mirror.key_range(f"members/{role}/", Member)
        # The members that should hold nothing, and why.
        self.sick: dict[str, str] = {}
        self.key = self.members.key(member.id)
        self._mirror = mirror
        self._env = mirror.env
        self._keyspace = mirror.keyspace
        self._ttl_seconds = ttl_seconds
        self._lease = 0
        self._left = False
        self._renewed_at = math.inf
        self._writing = asyncio.Lock()
        self._key_changed = asyncio.Event()
        self.members.on_change(self._on_change)

    @property
    def joined(self) -> bool:
        """Whether the mirror shows this very process as a member."""
        row = self.members.get(self.member.id)
        return row is not None and row.value.process == self.member.process

    @property
    def lease(self) -> int:
        """The lease for keys that should go when this member does; 0 while it has none."""
        return self._lease

    @property
    def has_lapsed(self) -> bool:
        """Whether its lease has gone unrenewed for so long that others may have replaced it."""
        return not self._left and self._env.monotonic() - self._renewed_at > self._ttl_seconds

    @property
    def oldest(self) -> bool:
        """Whether this process is the longest-standing member. It is, until its key goes."""
        entries = self.members.entries.values()
        return self.joined and min(entries, key=lambda e: e.create_revision).key == self.key

    async def join(self) -> None:
        """Take the id. A predecessor on the same folder is dead, since we hold the folder's lock.

        One on another folder, or of a later release, may be dead too, so it gets the time of a
        lease to expire.
        """
        deadline = self._env.monotonic() + self._ttl_seconds + _EXPIRY_MARGIN_SECONDS
        while True:
            try:
                return await self._publish(replace_predecessor=True)
            except (DuplicateMemberError, NewerFormatError, UnavailableError):
                if self._env.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def run(self) -> None:
        """Stay a member until `leave()`.

        If the id is taken over, it raises DuplicateMemberError or NewerFormatError.
        """
        failing = False
        while not self._left:
            self._key_changed.clear()
            try:
                await self._maintain()
            except (UnavailableError, DiskError) as error:
                if not failing:
                    log.warning("cannot renew the membership of %r: %s", self.member.id, error)
                failing = True
            else:
                if failing:
                    log.info("renewed the membership of %r again", self.member.id)
                failing, self._renewed_at = False, self._env.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if failing else self._ttl_seconds / 4):
                    await self._key_changed.wait()

    def update(self, **fields: object) -> None:
        """Change what this member says of itself. `run()` writes it."""
        changed = msgspec.structs.replace(self.member, **fields)
        if changed != self.member:
            self.member = changed
            self._key_changed.set()

    async def drain(self) -> None:
        """Ask the allocator to move everything away. If this fails, `run()` keeps trying."""
        self.member = msgspec.structs.replace(self.member, draining=True)
        await self._publish()

    async def leave(self) -> None:
        """Give up the id at once or, if the keyspace is out of reach, when the lease expires."""
        self._left = True
        self._key_changed.set()
        async with self._writing:
            lease, self._lease = self._lease, 0
            try:
                if lease:
                    await self._keyspace.revoke(lease)
            except UnavailableError as error:
                log.warning("left the membership of %r to expire: %s", self.member.id, error)

    def _on_change(self, name: str) -> None:
        self.sick = sick_members(row.value for row in self.members.values())
        if name == self.member.id:
            self._key_changed.set()

    async def _maintain(self) -> None:
        lease = self._lease
        if lease and not await self._keyspace.renew(lease) and lease == self._lease:
            log.warning("the lease of %r expired; joining again", self.member.id)
            self._lease = 0
        if not self._is_current(self.members.entries.get(self.member.id)):
            # Waiting for a mirror that lags would let the new lease expire too.
            await self._write_key(replace_predecessor=False)

    def _is_current(self, entry: Entry | None) -> bool:
        wanted = (envelope.encode(self.member), self._lease)
        return entry is not None and (entry.value, entry.lease) == wanted

    async def _publish(self, *, replace_predecessor: bool = False) -> None:
        await self._mirror.reach(await self._write_key(replace_predecessor))

    async def _write_key(self, replace_predecessor: bool) -> int:
        async with self._writing:
            while not self._left:
                entry = await self._keyspace.get(self.key)
                if entry is not None:
                    if self._is_current(entry):
                        return entry.revision
                    holder = envelope.decode(entry.value, Member, f"the key {self.key!r}")
                    self._check_holder(holder, replace_predecessor)
                self._lease = self._lease or await self._keyspace.grant(self._ttl_seconds)
                put = Put(self.key, envelope.encode(self.member), self._lease)
                expect = {self.key: entry.revision if entry else 0}
                try:
                    if revision := await self._keyspace.transact(expect, [put]):
                        return revision
                except LeaseExpiredError:
                    self._lease = 0
            return 0

    def _check_holder(self, holder: Member, replace_predecessor: bool) -> None:
        same_folder = holder.folder == self.member.folder
        if same_folder and (replace_predecessor or holder.process == self.member.process):
            return
        where = "a copy of this data folder" if same_folder else "another data folder"
        raise DuplicateMemberError(
            f"the id {holder.id!r} belongs to a live process at {holder.url} on host "
            f"{holder.host!r}, with {where}. Stop that process, or give this one another --id"
            f"{' and an empty --data folder' if same_folder else ''}."
        )


def sick_members(members: Iterable[Member]) -> dict[str, str]:
    """Those that should hold nothing, by what members say of themselves and each other, and why.

    Those that are left can all reach each other.
    """
    staying = {one.id: one for one in members if not one.draining}
    sick = {one.id: one.fault for one in staying.values() if one.fault}
    cuts = [
        (one.id, other)
        for one in staying.values()
        for other in one.cannot_reach
        if other in staying
    ]
    while cuts := [cut for cut in cuts if sick.keys().isdisjoint(cut)]:
        involved = collections.Counter(member for cut in cuts for member in cut)
        accused = collections.Counter(other for _, other in cuts)
        # The one in most cuts spares the most others.
        worst = max(involved, key=lambda member: (involved[member], accused[member], member))
        if accused[worst]:
            accusers = sorted(one for one, other in cuts if other == worst)
            sick[worst] = (
                f"broker {worst!r} cannot be reached by {', '.join(accusers)} at "
                f"{staying[worst].url}. Check the network, its --advertise and their logs."
            )
        else:
            lost = sorted(other for one, other in cuts if one == worst)
            sick[worst] = (
                f"broker {worst!r} cannot reach {', '.join(lost)}. Check the network and its log."
            )
    return sick
