"""Listing, applying and retrying shards, with no need of any application's code."""

import asyncio
import collections
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from newsreel.client.counts import Lag, lag_at
from newsreel.client.journals import JournalClient
from newsreel.client.tables import framing_of
from newsreel.cluster.allocator import Assignment
from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Delete, Entry, Keyspace, Put
from newsreel.cluster.membership import Member
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.keys import application_keys
from newsreel.consumer.coordination.records import ApplicationRecord, Failure, Role
from newsreel.consumer.spec import (
    ShardChange,
    ShardSpec,
    check_application_name,
    labels_with_id,
    log_name,
)
from newsreel.model import envelope
from newsreel.model.errors import (
    ConflictError,
    InvalidSpecError,
    NewsreelError,
    suggestion,
)
from newsreel.model.selector import Selector
from newsreel.model.values import Applied, Journal

T = TypeVar("T")

# A deletion takes three operations. What does no harm if it is left behind goes afterwards.
CHANGES_PER_TRANSACTION = MAX_TRANSACTION_OPERATIONS // 3
_GO_WITH_A_SHARD = (records.SPECS, records.FAILURES, records.REWINDS)
_GO_AFTER_IT = (records.PROGRESS, records.RETRIES)
_HEAD_SECONDS = 5.0


class ShardNotFoundError(NewsreelError, LookupError):
    """No shard has this id, or reads the journal that holds this key."""


class ReplicaStatus(msgspec.Struct, frozen=True):
    """`role` is None until the member has taken the shard up."""

    member: Member
    role: Role | None
    failure: Failure | None = None


class ShardStatus(msgspec.Struct):
    """A shard in a listing. If it `has_primary`, that is the first of `replicas`.

    `state` is running, recovering, failed, disabled or unassigned. `read_through` is a second
    or so old. `lag` is None until `add_lag`, and if a source's head cannot be had.
    `failure` stays, in any state, until the shard has committed past it. A `rewind` has yet
    to take effect.
    """

    application: str
    spec: ShardSpec
    revision: int
    create_revision: int
    state: str
    has_primary: bool
    replicas: list[ReplicaStatus]
    failure: Failure | None
    read_through: dict[str, int]
    rewind: records.Rewind | None = None
    lag: Lag | None = None

    @property
    def id(self) -> str:
        return self.spec.id


async def list_applications(keys: Keyspace) -> list[str]:
    return sorted({entry.key.partition("/")[0] for entry in (await keys.range("")).changed})


async def list_shards(
    keys: Keyspace, application: str | None = None, selector: Selector | None = None
) -> list[ShardStatus]:
    """The shards of one application or of all, in order."""
    by_application: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
    for entry in (await keys.range(f"{application}/" if application else "")).changed:
        name, _, key = entry.key.partition("/")
        by_application[name][key] = entry
    return [
        shard
        for name in sorted(by_application)
        for shard in _statuses(name, by_application[name])
        if selector is None or selector.matches(labels_with_id(shard.spec))
    ]


def _table(entries: dict[str, Entry], prefix: str, kind: type[T]) -> dict[str, T]:
    return {
        key[len(prefix) :]: records.decode(entry, kind)
        for key, entry in entries.items()
        if key.startswith(prefix)
    }


def _statuses(application: str, entries: dict[str, Entry]) -> Iterable[ShardStatus]:
    members = _table(entries, records.MEMBERS, Member)
    assignments = _table(entries, records.ASSIGNMENTS, Assignment)
    claims = _table(entries, records.CLAIMS, records.Claim)
    progress = _table(entries, records.PROGRESS, records.Progress)
    rewinds = _table(entries, records.REWINDS, records.Rewind)
    failures = _table(entries, records.FAILURES, Failure)
    reports: dict[str, dict[str, records.ReplicaRecord]] = collections.defaultdict(dict)
    for name, record in _table(entries, records.REPLICAS, records.ReplicaRecord).items():
        id, member = records.split_replica_name(name)
        reports[id][member] = record
    for id, spec in sorted(_table(entries, records.SPECS, ShardSpec).items()):
        holder = [claims[id].member] if id in claims and claims[id].member in members else []
        route = [*holder, *(assignments[id].members if id in assignments else ()), *reports[id]]
        replicas = [
            ReplicaStatus(members[name], report.role, report.failure)
            if (report := reports[id].get(name))
            else ReplicaStatus(members[name], None)
            for name in dict.fromkeys(route)
            if name in members
        ]
        state, failure = _state(spec, replicas, bool(holder), failures.get(id))
        read = progress[id].read_through if id in progress else {}
        entry = entries[records.SPECS + id]
        revisions = (entry.revision, entry.create_revision)
        yield ShardStatus(
            application,
            spec,
            *revisions,
            state,
            bool(holder),
            replicas,
            failure,
            read,
            rewinds.get(id),
        )


def _state(
    spec: ShardSpec, replicas: list[ReplicaStatus], has_primary: bool, kept: Failure | None
) -> tuple[str, Failure | None]:
    leading = has_primary and replicas[0].role is Role.PRIMARY
    failure = next((one.failure for one in replicas[: 1 if leading else None] if one.failure), None)
    if failure:
        return "failed", kept if kept and kept.repeats(failure) else failure
    if replicas:
        return "running" if leading else "recovering", kept
    return "disabled" if spec.disable else "failed" if kept else "unassigned", kept


async def add_lag(client: JournalClient, shards: Sequence[ShardStatus]) -> None:
    """Fill in `lag`, which takes two calls for each source, and more for one that is behind."""
    names = list({name for shard in shards for name in shard.spec.journals})
    extents = await asyncio.gather(*(_extent(client, name) for name in names))
    known = {name: one for name, one in zip(names, extents, strict=True) if one is not None}

    async def add(shard: ShardStatus) -> None:
        lags = []
        for source in shard.spec.sources:
            at = max(source.min_offset, shard.read_through.get(source.journal, 0))
            journal, head = known[source.journal]
            lags.append(lag_at(client, journal, at, head))
        shard.lag = Lag.of_all(await asyncio.gather(*lags))

    await asyncio.gather(*(add(one) for one in shards if known.keys() >= set(one.spec.journals)))


async def _extent(client: JournalClient, name: str) -> tuple[Journal, int] | None:
    """A journal and its head. None if unknown."""
    try:
        async with asyncio.timeout(_HEAD_SECONDS):
            # In this order, so that a reset between the two calls adds a gap and no bytes.
            head = await client.head(name)
            return await client.journal(name), head.offset
    except (NewsreelError, TimeoutError):
        return None


async def application_record(keys: Keyspace, application: str) -> ApplicationRecord | None:
    """None until a process of the application has run."""
    entry = await application_keys(keys, application).get(records.APPLICATION)
    return records.decode(entry, ApplicationRecord) if entry else None


async def apply_shards(
    keys: Keyspace,
    client: JournalClient,
    application: str,
    changes: Sequence[ShardChange],
    *,
    dry_run: bool = False,
) -> list[Applied]:
    """All are checked before any is changed. Up to CHANGES_PER_TRANSACTION change atomically."""
    check_application_name(application)
    if await application_record(keys, application) is None:
        for other in set(await list_applications(keys)) - {application}:
            if _folded(other) == _folded(application):
                raise InvalidSpecError(f"there is no application {application!r}. Write {other!r}.")
    own = application_keys(keys, application)
    entries = {e.key[len(records.SPECS) :]: e for e in (await own.range(records.SPECS)).changed}
    before = {id: records.decode(entry, ShardSpec) for id, entry in entries.items()}
    revisions = collections.defaultdict(int, {id: e.revision for id, e in entries.items()})
    outcomes: dict[str, str] = {}
    for change in changes:
        if change.id in outcomes:
            raise InvalidSpecError(f"the shard {change.id!r} is changed twice. Keep one.")
        old = before.get(change.id)
        outcomes[change.id] = _outcome(application, change, old, revisions[change.id])
    real = [change for change in changes if outcomes[change.id] != "unchanged"]
    await _check_sources(client, real, before)
    # Deletions go last, or a default shard might be made anew before its successor is there.
    real.sort(key=lambda change: change.spec is None)
    for first in range(0, 0 if dry_run else len(real), CHANGES_PER_TRANSACTION):
        part = real[first : first + CHANGES_PER_TRANSACTION]
        expect = {records.SPECS + change.id: revisions[change.id] for change in part}
        revision = await own.transact(expect, [op for one in part for op in _operations(one)])
        if revision is None:
            raise ConflictError(
                f"a shard was changed meanwhile, after {first} of these {len(real)} changes "
                "were made. List the shards, and apply again."
            )
        revisions.update((change.id, revision) for change in part)
        if left := [key + one.id for one in part if one.spec is None for key in _GO_AFTER_IT]:
            await own.transact({}, [Delete(key) for key in left])
    return [Applied(id, outcome, revisions[id]) for id, outcome in outcomes.items()]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _outcome(application: str, change: ShardChange, old: ShardSpec | None, revision: int) -> str:
    if change.spec == old:
        return "unchanged"
    if change.revision not in (None, revision):
        raise ConflictError(
            f"the shard {change.id!r} is at revision {revision}, not {change.revision}. "
            "List it again and redo the change, or use --force."
        )
    if old and change.spec and log_name(old, application) != log_name(change.spec, application):
        raise InvalidSpecError(
            f"the state of shard {change.id!r} is in {log_name(old, application)!r}, so its "
            "recovery_log_prefix cannot change. Leave it as it was."
        )
    return "deleted" if change.spec is None else "updated" if old else "created"


def _operations(change: ShardChange) -> list[Put | Delete]:
    if change.spec is not None:
        return [Put(records.SPECS + change.id, envelope.encode(change.spec))]
    return [Delete(one + change.id) for one in _GO_WITH_A_SHARD]


async def _check_sources(
    client: JournalClient, changes: Sequence[ShardChange], before: dict[str, ShardSpec]
) -> None:
    after = before | {change.id: change.spec for change in changes}
    defaults = {
        name: spec.id
        for spec in after.values()
        if spec and records.DEFAULT_LABEL in spec.labels and not spec.disable
        for name in spec.journals
    }
    journals = {journal.name: journal for journal in await client.journals()}
    for spec in filter(None, (change.spec for change in changes)):
        known = before[spec.id].journals if spec.id in before else ()
        for name in (name for name in spec.journals if name not in known):
            if name not in journals:
                raise InvalidSpecError(
                    f"the shard {spec.id!r} reads {name!r}, and there is no such journal. "
                    f"Create it first.{suggestion(name, journals)}"
                )
            framing_of(journals[name])
            if defaults.get(name, spec.id) != spec.id:
                raise InvalidSpecError(
                    f"{name!r} is already read by its default shard {defaults[name]!r}, so "
                    f"{spec.id!r} would handle each message a second time. Change that shard "
                    "instead, or give it `delete: true` in the same file."
                )


async def retry_shards(
    keys: Keyspace, shards: Sequence[ShardStatus], restart: bool = False
) -> None:
    """End the back-off of those that failed. With `restart`, all of them recover anew."""
    value = envelope.encode(records.Retry(restart))
    puts = [Put(f"{one.application}/{records.RETRIES}{one.id}", value) for one in shards]
    for first in range(0, len(puts), MAX_TRANSACTION_OPERATIONS):
        await keys.transact({}, puts[first : first + MAX_TRANSACTION_OPERATIONS])


async def forget_application(keys: Keyspace, client: JournalClient, application: str) -> None:
    """Discard its shards with their state, and all else that the keyspace has of it."""
    from newsreel.consumer import recovery

    own = application_keys(keys, application)
    if members := (await own.range(records.MEMBERS)).changed:
        raise ConflictError(
            f"{application!r} is running, as {records.decode(members[0], Member).id!r}. Stop its "
            "processes first. One that was killed counts until its lease ends."
        )
    for shard in await list_shards(keys, application):
        await recovery.discard(recovery.RecoveryLog(client, own, log_name(shard.spec, application)))
    deletes = [Delete(entry.key) for entry in (await own.range("")).changed]
    for first in range(0, len(deletes), MAX_TRANSACTION_OPERATIONS):
        await own.transact({}, deletes[first : first + MAX_TRANSACTION_OPERATIONS])


def no_shard(id: str, known: Iterable[str]) -> ShardNotFoundError:
    hint = suggestion(id, known) or " See `newsreel shards list`."
    return ShardNotFoundError(f"there is no shard {id[:200]!r}.{hint}")
