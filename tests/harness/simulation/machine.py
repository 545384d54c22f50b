"""A host with a disk, on which a real broker runs, dies and starts again."""

import asyncio
import contextlib
from pathlib import Path

from newsreel.broker.broker import Broker
from newsreel.broker.context import Settings
from newsreel.broker.scheduling import time_turns_by
from newsreel.broker.server.connection import Connection
from newsreel.broker.server.gate import Gate
from newsreel.broker.server.staging import Staging
from newsreel.broker.spool.recovery import recover_all
from newsreel.broker.spool.wal import WriteAheadLog
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Member
from newsreel.model.errors import DamagedDataError, StoreError, UnavailableError
from tests.harness.simulation.disk import MemoryDisk
from tests.harness.simulation.history import epoch_of
from tests.harness.simulation.keyspace import KeyspaceClient
from tests.harness.simulation.loop import Process

# They end only when the simulator says so.
LEASE_SECONDS = 3.0
_DRAIN_SECONDS = 1.0


def _settings(env):
    return Settings(
        "file:///simulated/", Staging(Path("staging")), LEASE_SECONDS, gate=Gate(env=env)
    )


class Machine:
    def __init__(self, world, name):
        self.name = name
        self.url = f"http://{name}:1"
        self.process = self.broker = self.keyspace = None
        self.stays_down = False
        self._world = world
        self._scheduler = world.scheduler
        self.log_is_damaged = False
        # Files that a failed sync left to the log.
        self.unwritten = []
        self._starts = 0
        self._folder = 0
        self._checked = {}
        self.disk = MemoryDisk(world.scheduler.random)

    @property
    def up(self):
        return self.process is not None and self.process.alive

    def start(self):
        if self.up or self.stays_down:
            return
        world = self._world
        self._scheduler.say(f"{self.name} starts")
        self._starts += 1
        self.broker = None
        self.process = process = Process(self._scheduler, self.name, world.network)
        self.keyspace = KeyspaceClient(world.keyspace, self._scheduler, process, world.weather)
        self.disk.before_change = process.act
        self.disk.before_removal = self._check_removal
        self.disk.on_writes_lost = self._count_failed_sync
        process.on_death.append(lambda: world.on_death(self, process))
        process.on_death.append(self._count_harm_to_the_log)
        process.after_step = self._check_watermarks
        process.spawn(self._serve(process))

    def stop(self):
        """As SIGTERM does."""
        if self.up and self.broker is not None:
            self.process.spawn(self._drain(self.broker, self.process))

    def lose_power(self):
        self.process.kill()
        histories = [journal.history for journal in self._world.journals]
        unstored = [history.unstored_epochs(self.disk) for history in histories]
        changed = [epoch_of(name) for name in self.disk.lose_power()]
        for history, epochs in zip(histories, unstored, strict=True):
            history.rebooted(self.name, epochs, changed)

    def harm(self, names):
        for journal in self._world.journals:
            journal.history.harmed(self.name, map(epoch_of, names))

    def lose_disk(self):
        self.process.kill()
        # After a power cut, a spool may have been in the log alone.
        self.harm([epoch for one in self._world.journals for epoch in one.history.proposals])
        self.disk = MemoryDisk(self._scheduler.random)
        self._folder += 1
        self._world.expire_leases(lambda holder: holder.name == self.name)

    async def _serve(self, process):
        time_turns_by(self._scheduler.env)
        # No two neighbours agree on the time of day.
        env = self._scheduler.skewed(0.3 * (int(self.name[1:]) % 3))
        wal = WriteAheadLog(self.disk, env)
        try:
            spools = recover_all(wal)
        except OSError:
            process.kill()
            return
        self.log_is_damaged = False
        me = Member(self.name, self.name, self.name, self.url, str(self._folder), str(self._starts))
        mirror = Mirror(self.keyspace, env=env)
        broker = Broker(mirror, me, wal, _settings(env))
        process.spawn(mirror.run())
        try:
            await mirror.ready()
            await broker.join(spools)
        except UnavailableError:
            process.kill()
            return
        self.broker = broker
        self._world.network.listeners[self.name] = (process, lambda: Connection(broker))
        await broker.run()

    async def _drain(self, broker, process):
        await broker.drain(_DRAIN_SECONDS)
        with contextlib.suppress(StoreError):
            await broker.close()
        await asyncio.sleep(0)
        process.kill()

    def _count_failed_sync(self, names):
        self.unwritten += names
        if self.log_is_damaged:
            self.harm(names)
        for history in (journal.history for journal in self._world.journals):
            epochs = [epoch for epoch in map(epoch_of, names) if not history.is_synced(epoch)]
            history.harmed(self.name, epochs)

    def _count_harm_to_the_log(self):
        if self.log_is_damaged:
            self.harm(self.disk.names())

    def _check_watermarks(self):
        """Show the history each byte that a reader here could be given, as soon as it could."""
        for name, journal in self.broker.journals.items() if self.broker else ():
            for epoch, spool in journal.spools.items():
                if self._checked.get(epoch) != spool.replica.known and spool.intact:
                    self._show(spool, self._world.named(name).history)

    def _show(self, spool, history):
        known = spool.replica.known
        for file in spool.files:
            begin, end = max(file.begin, self._checked.get(spool.epoch, 0)), min(file.end, known)
            if begin < end:
                with contextlib.suppress(DamagedDataError, FileNotFoundError):
                    source = f"{self.name}'s spool of {spool.epoch}"
                    history.witness(begin, file.read(begin, end), source)
        self._checked[spool.epoch] = known

    def _check_removal(self, name):
        for journal in self._world.journals:
            journal.history.removing(self.name, self.disk, name)
