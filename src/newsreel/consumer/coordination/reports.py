"""What a process tells the others through the keyspace: claims, roles, failures and progress."""

import asyncio
import collections
import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping

from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Delete, Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Membership
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.records import Claim, Failure, Progress, ReplicaRecord
from newsreel.consumer.runtime.local_shard import LocalShard
from newsreel.consumer.spec import ShardSpec
from newsreel.model import envelope
from newsreel.model.errors import DiskError, UnavailableError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_PROGRESS_SECONDS = 1.0
# etcd keeps every write until it is compacted, so many busy shards take turns.
_PROGRESS_KEYS_AT_A_TIME = 16
_FINISH_SECONDS = 2.0


class Reports:
    def __init__(
        self, mirror: Mirror, membership: Membership, local_shards: Mapping[str, LocalShard]
    ) -> None:
        self._mirror = mirror
        self._membership = membership
        self._me = membership.member.id
        self._local_shards = local_shards
        self._specs = mirror.key_range(records.SPECS, ShardSpec)
        self._claims = mirror.key_range(records.CLAIMS, Claim)
        self._records = mirror.key_range(records.REPLICAS, ReplicaRecord)
        self._progress = mirror.key_range(records.PROGRESS, Progress)
        self._failures = mirror.key_range(records.FAILURES, Failure)
        self._rewinds = mirror.key_range(records.REWINDS, records.Rewind)
        self._reporters: dict[str, set[str]] = collections.defaultdict(set)
        self._wanted: dict[str, tuple[ReplicaRecord, bool]] = {}
        self._unwritten: dict[str, None] = {}
        self._unwritten_progress: dict[str, Progress] = {}
        # The revisions of failures that are over, as their shards may end before these are deleted.
        self._passed: dict[str, int] = {}
        self._woken = asyncio.Event()
        self._writing = asyncio.Lock()
        self._records.on_change(self._index)

    def on_change(self, callback: Callable[[str], object]) -> None:
        self._claims.on_change(callback)
        self._records.on_change(lambda name: callback(records.split_replica_name(name)[0]))

    def holder(self, id: str) -> str | None:
        row = self._claims.get(id)
        return row.value.member if row else None

    def of(self, id: str) -> dict[str, ReplicaRecord]:
        """What the live members say of their parts in a shard."""
        return {
            member: self._records[name].value
            for member in self._reporters.get(id, ())
            if (name := records.replica_name(id, member)) in self._records
            and member in self._membership.members
        }

    def set(self, id: str, record: ReplicaRecord | None, *, claim: bool) -> None:
        """Have the keyspace say this soon. The claim is taken only if nobody has it."""
        if record is None:
            self._wanted.pop(id, None)
        else:
            self._wanted[id] = (record, claim)
        # Even with nothing to write yet: a write under way may be about to make it so.
        self._unwritten[id] = None
        self._woken.set()

    def note_progress(self, local: LocalShard) -> None:
        if (kept := self._failures.get(local.id)) and local.has_passed(kept.value):
            self._passed[local.id] = kept.revision
            self._unwritten[local.id] = None
            self._woken.set()
        row = self._progress.get(local.id)
        if local.read_through and (row is None or row.value.read_through != local.read_through):
            self._unwritten_progress[local.id] = Progress(local.read_through)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_progress_written())
            while True:
                await self._woken.wait()
                self._woken.clear()
                while self._unwritten:
                    try:
                        async with self._writing:
                            await self._write_some()
                    except (UnavailableError, DiskError) as error:
                        log.debug("cannot report on shards yet: %s", error)
                        await asyncio.sleep(_RETRY_SECONDS)

    async def finish(self) -> None:
        with contextlib.suppress(UnavailableError, DiskError, TimeoutError):
            async with asyncio.timeout(_FINISH_SECONDS):
                while self._unwritten_progress:
                    await self._write_progress()
                async with self._writing:
                    while self._unwritten:
                        await self._write_some()

    def _index(self, name: str) -> None:
        id, member = records.split_replica_name(name)
        if name in self._records:
            self._reporters[id].add(member)
        else:
            self._reporters[id].discard(member)
            if not self._reporters[id]:
                del self._reporters[id]

    async def _write_some(self) -> None:
        lease = self._membership.lease
        if not lease:
            raise UnavailableError("this process has no lease.")
        ids = list(itertools.islice(self._unwritten, MAX_TRANSACTION_OPERATIONS // 4))
        expect: dict[str, int] = {}
        operations: list[Put | Delete] = []
        for id in ids:
            del self._unwritten[id]
            operations += self._operations(id, lease, expect)
            operations += self._rewind_operations(id, expect)
            operations += self._failure_operations(id, expect)
        if not operations:
            return
        written = False
        try:
            revision = await self._mirror.keyspace.transact(expect, operations)
            await (self._mirror.reach(revision) if revision else self._mirror.catch_up())
            written = revision is not None
        finally:
            if not written:
                self._unwritten.update(dict.fromkeys(ids))

    def _operations(self, id: str, lease: int, expect: dict[str, int]) -> list[Put | Delete]:
        record, claim = self._wanted.get(id, (None, False))
        operations: list[Put | Delete] = []
        name = records.replica_name(id, self._me)
        row, key = self._records.get(name), self._records.key(name)
        if record is None and row is not None:
            operations.append(Delete(key))
        elif record is not None and (row is None or (row.value, row.lease) != (record, lease)):
            operations.append(Put(key, envelope.encode(record), lease))
        key, mine = self._claims.key(id), self.holder(id) == self._me
        if claim and (id not in self._claims.entries or (mine and self._claims[id].lease != lease)):
            operations.append(Put(key, envelope.encode(Claim(self._me)), lease))
        elif mine and not claim:
            operations.append(Delete(key))
        else:
            return operations
        expect[key] = self._claims.revision(id)
        return operations

    def _rewind_operations(self, id: str, expect: dict[str, int]) -> list[Delete]:
        row, local = self._rewinds.get(id), self._local_shards.get(id)
        if row is None or local is None or local.committed.checkpoint.rewind != row.value.id:
            return []
        self._passed[id] = self._failures.revision(id)
        expect[self._rewinds.key(id)] = row.revision
        return [Delete(self._rewinds.key(id))]

    def _failure_operations(self, id: str, expect: dict[str, int]) -> list[Put | Delete]:
        """The failure of whoever leads is the shard's, and is kept with no lease."""
        key, kept, local = (
            self._failures.key(id),
            self._failures.get(id),
            self._local_shards.get(id),
        )
        failure = self._wanted[id][0].failure if id in self._wanted else None
        if kept is None or self._passed.get(id) != kept.revision:
            self._passed.pop(id, None)
        operation: Put | Delete
        if failure and not (kept and failure.repeats(kept.value)):
            is_standby = local is not None and not local.leads
            if is_standby or id not in self._specs or self.holder(id) not in (None, self._me):
                return []
            operation = Put(key, envelope.encode(failure))
            # Neither a deposed primary nor a deleted shard leaves one.
            expect[self._claims.key(id)] = self._claims.revision(id)
            expect[self._specs.key(id)] = self._specs.revision(id)
        elif (
            kept
            and not failure
            and (id in self._passed or (local and local.has_passed(kept.value)))
        ):
            operation = Delete(key)
        else:
            return []
        expect[key] = self._failures.revision(id)
        return [operation]

    async def _keep_progress_written(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            for local in self._local_shards.values():
                if self.holder(local.id) == self._me:
                    self.note_progress(local)
            with contextlib.suppress(UnavailableError, DiskError):
                await self._write_progress()

    async def _write_progress(self) -> None:
        ids = list(itertools.islice(self._unwritten_progress, _PROGRESS_KEYS_AT_A_TIME))
        taken = {id: self._unwritten_progress.pop(id) for id in ids}
        if puts := [
            Put(self._progress.key(id), envelope.encode(progress))
            for id, progress in taken.items()
            if id in self._specs and self.holder(id) in (None, self._me)
        ]:
            await self._mirror.keyspace.transact({}, puts)
