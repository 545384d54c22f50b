"""What all of a broker's journals share: its view of the cluster, disk, links and counters."""

import asyncio
import collections
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from newsreel.broker.catalog.table_index import TableIndex
from newsreel.broker.replication.cluster_size import ClusterSize
from newsreel.broker.replication.peers import Peers
from newsreel.broker.scheduling import Threads, turns
from newsreel.broker.server.checker import Checker
from newsreel.broker.server.gate import Gate
from newsreel.broker.server.staging import Staging
from newsreel.broker.spool.disk_health import DiskHealth
from newsreel.broker.spool.group_commit import GroupCommit
from newsreel.broker.storage.backlog import Backlog
from newsreel.broker.storage.calls import StoreCalls, Work
from newsreel.broker.storage.table_notes import NotedTables
from newsreel.cluster.allocator import Allocator, Want
from newsreel.cluster.keyspace.batching import BatchedWrites
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Member, Membership
from newsreel.model.coordination import log_spec
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import (
    JournalNotFoundError,
    NewsreelError,
    UnavailableError,
    suggestion,
)
from newsreel.model.histogram import Histogram
from newsreel.model.names import is_internal
from newsreel.model.spec import DEFAULT_REPLICATION, Flags, JournalSpec
from newsreel.store.policy import StorePolicy
from newsreel.store.tenancy import Tenancy
from newsreel.store.urls import normalise
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.link import Link

T = TypeVar("T")

log = logging.getLogger(__name__)

NEVER_OPENED = EpochRecord()
_CATCH_UP_SECONDS = 2.0
_WARN_AGAIN_SECONDS = 10.0
# Comparing a name with every other one is slow; beyond this many, only its neighbours are tried.
_MAX_SUGGESTION_CANDIDATES = 500
_COMMIT_SECONDS = (0.00025, 0.001, 0.004, 0.016, 0.064, 0.256, 1.024, 4.096)


@dataclass(slots=True)
class Counters:
    # As a primary, and as a follower.
    commits: int = 0
    committed_bytes: int = 0
    followed_commits: int = 0
    followed_bytes: int = 0
    commit_seconds: Histogram = field(default_factory=lambda: Histogram(_COMMIT_SECONDS))
    read_bytes: int = 0
    epochs_led: int = 0
    fragments_stored: int = 0
    # By the name of the call's class, and of the error's.
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    failures: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass(frozen=True)
class Settings:
    """`store` is that of journals which name none. `max_unstored` is in bytes per journal."""

    store: str
    staging: Staging
    lease_seconds: float
    max_unstored: int | None = None
    tenancy: Tenancy | None = None
    policy: StorePolicy | None = None
    gate: Gate = field(default_factory=Gate)
    peer_credentials: Credentials = field(default_factory=Credentials)


class Context:
    def __init__(
        self,
        mirror: Mirror,
        me: Member,
        commits: GroupCommit,
        settings: Settings,
        on_peer_notice: Callable[[Link, Any], None],
    ) -> None:
        self.id = me.id
        self.zone = me.zone
        self.mirror = mirror
        self.env = mirror.env
        self.commits = commits
        self.settings = settings
        self.specs = mirror.key_range("journals/", JournalSpec)
        self.tables = TableIndex(mirror, self.specs)
        self.epochs = mirror.key_range("epochs/", EpochRecord)
        me = replace(me, knows_tables=True, coordinates=True)
        self.membership = Membership(mirror, "brokers", me, settings.lease_seconds)
        self.members = self.membership.members
        self._wants: dict[str, Want] = {}
        self.allocator = Allocator(mirror, self.membership, lambda: self._wants)
        self.assignments = self.allocator.assignments
        lease = settings.lease_seconds
        self.peers = Peers(self.membership, lease, settings.peer_credentials, on_peer_notice)
        self.disk_health = DiskHealth(self.membership, commits, lease)
        warn = functools.partial(self.warn, "record the cluster's size")
        self.size = ClusterSize(mirror, self.membership, warn)
        self.assignments.on_change(lambda name: self.size.saw_replicas(len(self.route(name))))
        self.epochs.on_change(lambda name: self.size.saw_replicas(len(self.record(name).members)))
        self.writes = BatchedWrites(mirror.keyspace)
        self.keyspace_reachable = True
        self.queued_bytes = 0
        self.threads = Threads(self.env)
        self.checker = Checker(self.threads)
        self.counters = Counters()
        self.backlog = Backlog(self.env)
        self.gate = settings.gate
        self.policy = settings.policy or StorePolicy(settings.store)
        self._store_calls = StoreCalls(settings.tenancy)
        self.noted_tables = NotedTables(mirror, self.tables, self.in_store, self._noted_in)
        # Given a mounted journal, it takes up what that one's own cluster has done to its table.
        self.follow_table: Callable[[str], Awaitable[None]]
        self._warned_at: dict[str, float] = {}
        self.specs.on_change(self._update_want)
        self.specs.on_change(self.gate.on_spec_change)
        self.epochs.on_change(self._update_want)
        self.members.on_change(self._update_homes)

    @property
    def draining(self) -> bool:
        return self.membership.member.draining

    @property
    def sick(self) -> dict[str, str]:
        return self.membership.sick

    @property
    def nobody_stays(self) -> bool:
        """Whether this broker is leaving with no other to take its journals."""
        others = (row.value for name, row in self.members.items() if name != self.id)
        return self.draining and all(member.draining for member in others)

    def spec(self, name: str) -> JournalSpec | None:
        """With what its table decides for it, which `specs` may hold as it once was."""
        spec = self.tables.spec(name)
        if spec is None and is_internal(name) and name in self.epochs:
            return log_spec(name, self.record(name).stores)
        return spec

    def record(self, name: str) -> EpochRecord:
        row = self.epochs.get(name)
        return row.value if row else NEVER_OPENED

    def route(self, name: str) -> tuple[str, ...]:
        row = self.assignments.get(name)
        return row.value.members if row else ()

    def stores(self, name: str) -> tuple[str, ...]:
        spec = self.spec(name)
        named = self.record(name).stores if spec is None else spec.fragment.stores
        return self.resolve(named)

    def _noted_in(self, name: str) -> tuple[str, str]:
        return self.settings.store, normalise(self.stores(name)[0])

    def resolve(self, named: Iterable[str]) -> tuple[str, ...]:
        """The stores that a spec means by these."""
        return tuple(map(self.policy.resolve, named)) or (self.settings.store,)

    async def in_store(self, work: Work, stores: Iterable[str], function: Callable[[], T]) -> T:
        """Every use of a store passes here, since a spec may be older than the operator's rules."""
        stores = tuple(stores)
        for url in stores:
            self.policy.check(url)
        return await self._store_calls.run(work, stores, function)

    async def require_vacant(self, store: str) -> None:
        """Raise InvalidInputError if it is the store of another cluster, which is running."""
        if (tenancy := self.settings.tenancy) is not None and store != tenancy.store:
            await self.in_store(Work.OPEN, [store], lambda: tenancy.require_vacant(store))

    async def begin_writing(self, stores: Iterable[str]) -> None:
        """Call it before a journal in these stores is opened, restored, reset or pruned."""
        for store in stores:
            await self.require_vacant(store)
        if (tenancy := self.settings.tenancy) is not None and tenancy.last_writer is not None:
            await self.in_store(Work.OPEN, [tenancy.store], tenancy.begin)

    def why_unreadable(self, name: str) -> NewsreelError | None:
        """Its keys may be a later release's, which `spec` and `record` show as absent.

        So whoever would act on their absence must ask this first, and leave the journal alone.
        """
        return (
            self.specs.unreadable.get(name)
            or self.epochs.unreadable.get(name)
            or self.tables.why_unreadable(name)
        )

    def is_readable(self, name: str) -> bool:
        return self.why_unreadable(name) is None

    def require_readable(self, name: str) -> None:
        if (error := self.why_unreadable(name)) is not None:
            raise error.with_traceback(None)

    def is_mounted(self, name: str) -> bool:
        """Whether the journal is another cluster's, and only read here from its store."""
        spec = self.spec(name)
        return spec is not None and spec.flags == Flags.O_RDONLY and not self.record(name).number

    def looks_after(self, name: str) -> bool:
        """A journal's upkeep falls to its primary or, while it has none, to the oldest broker."""
        route = self.route(name)
        if route and route[0] in self.members:
            return route[0] == self.id
        return self.membership.oldest

    def warn(self, what: str, error: Exception) -> None:
        """A dead broker fails every journal alike, and one line says as much as thousands."""
        now = self.env.monotonic()
        if now - self._warned_at.get(str(error), float("-inf")) > _WARN_AGAIN_SECONDS:
            recent = self._warned_at.items()
            self._warned_at = {k: at for k, at in recent if now - at <= _WARN_AGAIN_SECONDS}
            self._warned_at[str(error)] = now
            log.warning("Cannot %s yet: %s", what, error)

    def sickness(self, member: str) -> str:
        """Its own fault counts even when a full disk keeps it out of the keyspace."""
        own = self.membership.member.fault if member == self.id else ""
        return own or self.sick.get(member, "")

    def is_healthy(self, member: str) -> bool:
        return member in self.members and member not in self.sick

    def is_live(self, member: str) -> bool:
        """Whether it is in the cluster, be it with a key that only a later release can read."""
        return member in self.members.entries

    def url_of(self, member: str) -> str | None:
        row = self.members.get(member)
        return row.value.url if row else None

    async def catch_up(self) -> None:
        """For a client that waits, and might do better at another broker than wait for long."""
        if self.keyspace_reachable:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CATCH_UP_SECONDS):
                    return await self.mirror.catch_up()
        raise UnavailableError(
            f"broker {self.id!r} gets no answer from its keyspace. Check that etcd is healthy."
        )

    async def catch_up_if_possible(self) -> None:
        """For answers that are better a little stale than withheld while etcd is down."""
        with contextlib.suppress(UnavailableError):
            await self.catch_up()

    async def find_spec(self, name: str) -> JournalSpec:
        if self.spec(name) is None:
            # Another broker may have made it a moment ago.
            await self.catch_up()
            await turns().wait()
        return self.require_spec(name, suggest=True)

    def require_spec(self, name: str, *, suggest: bool = False) -> JournalSpec:
        self.require_readable(name)
        spec = self.spec(name)
        if spec is None:
            raise self._not_found(name, list(self.specs) if suggest else [])
        return spec

    def _not_found(self, name: str, names: list[str]) -> JournalNotFoundError:
        if len(names) > _MAX_SUGGESTION_CANDIDATES:
            names = sorted([*names, name])
            at, half = names.index(name), _MAX_SUGGESTION_CANDIDATES // 2
            names = names[max(0, at - half) : at] + names[at + 1 : at + half]
        hint = suggestion(name, names) or " `newsreel journals list` shows those that exist."
        return JournalNotFoundError(f"there is no journal {name!r}.{hint}", journal=name)

    def zones_for(self, spec: JournalSpec) -> tuple[str, ...]:
        live = {row.value.zone for row in self.members.values()}
        return tuple(sorted(filter(spec._is_at_home_in, live)))

    def _update_homes(self, _: str) -> None:
        for name, row in self.specs.items():
            if row.value.home:
                self._update_want(name)

    def _update_want(self, name: str) -> None:
        spec, record = self.spec(name), self.record(name)
        want = None
        if not self.is_readable(name):
            want = Want(len(self.route(name)) or DEFAULT_REPLICATION)
        elif spec is not None and not record.suspended:
            # A home with no broker stays as it is, since no zones at all would mean any.
            zones = spec.home and (self.zones_for(spec) or spec.home)
            want = Want(spec.replication or DEFAULT_REPLICATION, zones)
        elif record.members:
            # A deleted journal keeps one broker until that has closed its epoch.
            want = Want(1)
        if want != self._wants.get(name):
            if want is None:
                del self._wants[name]
            else:
                self._wants[name] = want
            self.allocator.wake(name)
