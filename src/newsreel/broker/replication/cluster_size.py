"""How many brokers the cluster has had at once, which decides whether one copy is enough."""

from collections.abc import Callable

import msgspec

from newsreel.broker.scheduling import Chore
from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Membership
from newsreel.model import envelope
from newsreel.model.errors import InsufficientBrokersError, NewsreelError
from newsreel.model.names import is_internal
from newsreel.model.spec import JournalSpec

_KEY = "disks"


class Disks(msgspec.Struct, frozen=True):
    """The workers of one `serve` count as one."""

    count: int


class ClusterSize:
    """It grows by itself, and falls only by `shrink`."""

    def __init__(
        self, mirror: Mirror, membership: Membership, warn: Callable[[NewsreelError], None]
    ) -> None:
        self.count = 1
        self.on_change: Callable[[], None] = lambda: None
        self._mirror = mirror
        self._members = membership.members
        self._table = mirror.key_range(_KEY, Disks)
        self._table.on_change(self._on_key_change)
        self._members.on_change(lambda _: self._grow_to(self._live()))
        self.chore = Chore(mirror.env, warn, self._record, lambda: None, 2.0)

    def saw_replicas(self, count: int) -> None:
        """Until the size is recorded, as after an upgrade from 0.1.0, old routes show it."""
        if count > self.count and "" not in self._table.entries:
            self._grow_to(count)

    def fewest_replicas(self, spec: JournalSpec) -> int:
        return spec.replication or min(2, self.count)

    def shortage(self, spec: JournalSpec, placed: int) -> InsufficientBrokersError | None:
        """The refusal of appends to a journal with this many replicas, if they are too few."""
        if placed >= (fewest := self.fewest_replicas(spec)):
            return None
        if spec.replication:
            message = (
                f"{spec.name!r} asks for {fewest} replicas, and only {placed} can be placed. "
                "Start more brokers, or lower `replication` in its spec. The workers of one "
                "`serve` count as one."
            )
        elif is_internal(spec.name):
            message = (
                "groups, idempotency keys and transactions across journals need two healthy "
                "brokers, since one lost disk would lose their state. Start or repair another: see "
                "`newsreel brokers list`. If the others are gone for good, run "
                "`newsreel brokers shrink`."
            )
        else:
            where = f" in its home ({', '.join(spec.home)})" if spec.home else ""
            message = (
                f"{spec.name!r} takes no appends while fewer than two healthy brokers{where} can "
                "hold it, since one lost disk would lose them. Start or repair another: see "
                "`newsreel brokers list`. To accept one copy, state `replication: 1` in its spec "
                "or, if the others are gone for good, run `newsreel brokers shrink`."
            )
        # Clients wait for brokers that are only away.
        return InsufficientBrokersError(message, transient=fewest <= self.count)

    async def shrink(self) -> int:
        """Forget the brokers that have left. Returns how many there are."""
        while True:
            await self._mirror.catch_up()
            if await self._write(count := self._live()):
                return count

    def _live(self) -> int:
        staying = (row.value for row in self._members.values() if not row.value.draining)
        return len({member.disk_id for member in staying}) or 1

    def _recorded(self) -> int:
        return self._table[""].value.count if "" in self._table else 1

    def _grow_to(self, count: int) -> None:
        self._set(max(count, self.count))

    def _on_key_change(self, _: str) -> None:
        # A wipe of etcd deletes the key, and is no reason to forget.
        self._set(max(self._recorded(), self._live()) if "" in self._table else self.count)

    def _set(self, count: int) -> None:
        before, self.count = self.count, count
        if count > self._recorded():
            self.chore.wake()
        if count != before:
            self.on_change()

    async def _record(self) -> None:
        while self.count > self._recorded() and "" not in self._table.unreadable:
            if not await self._write(self.count):
                await self._mirror.catch_up()

    async def _write(self, count: int) -> bool:
        if (error := self._table.unreadable.get("")) is not None:
            raise error.with_traceback(None)
        put = Put(_KEY, envelope.encode(Disks(count)))
        revision = await self._mirror.keyspace.transact({_KEY: self._table.revision("")}, [put])
        if revision is not None:
            await self._mirror.reach(revision)
        return revision is not None
