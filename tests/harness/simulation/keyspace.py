"""A keyspace in memory, and each broker's unreliable way to it."""

import asyncio
import collections
import itertools

from newsreel.cluster.keyspace.base import Entry, LeaseExpiredError, Put, Update, summarize
from newsreel.model.errors import UnavailableError


class MemoryKeyspace:
    def __init__(self):
        self.entries = {}
        self.revision = 1
        self.watchers = []
        # Each live lease, with the name of the process that asked for it.
        self.leases = {}
        self._lease_ids = itertools.count(1)

    def transact(self, expect, operations):
        for key, revision in expect.items():
            if revision != (self.entries[key].revision if key in self.entries else 0):
                return None
        if any(isinstance(op, Put) and op.lease not in (0, *self.leases) for op in operations):
            raise LeaseExpiredError("the lease has expired.")
        return self._commit({op.key: op if isinstance(op, Put) else None for op in operations})

    def grant(self, holder):
        lease = next(self._lease_ids)
        self.leases[lease] = holder
        return lease

    def revoke(self, lease):
        self.leases.pop(lease, None)
        if keys := [key for key, entry in self.entries.items() if entry.lease == lease]:
            self._commit(dict.fromkeys(keys))

    def _commit(self, puts):
        self.revision += 1
        states = dict.fromkeys(puts)
        for key, put in puts.items():
            old = self.entries.pop(key, None)
            if put is not None:
                created = old.create_revision if old else self.revision
                entry = Entry(key, put.value, self.revision, created, put.lease)
                states[key] = self.entries[key] = entry
        update = summarize(self.revision, states)
        for watcher in list(self.watchers):
            watcher(update)
        return update.revision


class KeyspaceClient:
    """Implements what brokers use of `Keyspace`. `weather` says how badly it behaves."""

    def __init__(self, keyspace, scheduler, process, weather):
        self.cut_until = 0.0
        self.stale_until = 0.0
        self._keyspace = keyspace
        self._scheduler = scheduler
        self._process = process
        self._weather = weather

    async def get(self, key):
        return await self._call(self._keyspace.entries.get, key)

    async def revision(self):
        return await self._call(lambda: self._keyspace.revision)

    async def grant(self, ttl_seconds):
        return await self._call(self._keyspace.grant, self._process)

    async def renew(self, lease):
        return await self._call(self._keyspace.leases.__contains__, lease)

    async def revoke(self, lease):
        await self._call(self._keyspace.revoke, lease)

    async def transact(self, expect, operations):
        scheduler, name = self._scheduler, self._process.name
        self._process.act()
        leased = any(isinstance(op, Put) and op.lease for op in operations)
        if leased or not scheduler.chance(self._weather.doubt_rate):
            return await self._call(self._keyspace.transact, expect, operations)
        if scheduler.chance(0.5):
            scheduler.note("fault: compare-and-set unanswered", name)
            await self._call(self._keyspace.transact, expect, operations)
        else:
            scheduler.note("fault: compare-and-set lands late", name)
            delay = scheduler.random.choice((0.01, 0.055, 0.06, 0.07, 0.3))
            scheduler.after(delay, self._keyspace.transact, expect, operations)
        raise UnavailableError("the keyspace did not answer.")

    async def watch(self, prefix):
        keyspace, scheduler, process = self._keyspace, self._scheduler, self._process
        updates, arrived = collections.deque(), asyncio.Queue()
        arrival = 0.0

        def send(update):
            nonlocal arrival
            soonest = scheduler.now + scheduler.latency()
            arrival = max(arrival, soonest, self.cut_until, self.stale_until)
            updates.append(update)
            process.call_at(arrival, arrived.put_nowait, None)

        send(Update(keyspace.revision, list(keyspace.entries.values()), snapshot=True))
        keyspace.watchers.append(send)
        process.on_death.append(lambda: keyspace.watchers.remove(send))
        while True:
            await arrived.get()
            yield updates.popleft()

    async def _call(self, function, *args):
        if self._scheduler.now < self.cut_until:
            await asyncio.sleep(0.1)
            raise UnavailableError("the keyspace cannot be reached.")
        return await self._process.run_in_executor(None, function, *args)
