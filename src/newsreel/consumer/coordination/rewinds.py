"""Asking for shards to be rewound, with no need of any application's code."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from newsreel.client.journals import JournalClient, seek
from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Delete, Keyspace, Put
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.catalog import ShardStatus, application_record, list_shards
from newsreel.consumer.coordination.records import Rewind, Role
from newsreel.consumer.recovery.log import EXTERNAL, RecoveryLog
from newsreel.model import envelope
from newsreel.model.errors import ConflictError, InvalidInputError

_SHARDS_AT_A_TIME = MAX_TRANSACTION_OPERATIONS // 2
_POLL_SECONDS = 0.1


class Plan(NamedTuple):
    """How many records a shard would read `again` and would `skip`, as of a second or so ago.

    `limits` say, for each source that cannot go back as far as was asked, why.
    """

    again: int
    skip: int
    limits: list[str]


async def plan_rewind(client: JournalClient, shard: ShardStatus, to: int | None) -> Plan:
    """`to` is in unix microseconds, or None for the beginning."""
    again, skip, limits = 0, 0, []
    for source in shard.spec.sources:
        name, floor = source.journal, source.min_offset
        goal = await (seek(client, name, time=to) if to else seek(client, name, offset=0))
        if goal.offset < floor:
            goal = await seek(client, name, offset=floor)
            limits.append(f"{name} goes back only to its min_offset, {floor}")
        elif goal.offset and goal.offset <= (await client.journal(name)).first:
            limits.append(f"{name} was pruned before offset {goal.offset}")
        at = await seek(client, name, offset=max(floor, shard.read_through.get(name, 0)))
        again += max(0, at.count - goal.count)
        skip += max(0, goal.count - at.count)
    return Plan(again, skip, limits)


async def check_can_reset(keys: Keyspace, application: str, log: RecoveryLog) -> None:
    """The log tells where the state is, since a store of the user's may wrap an embedded one."""
    if (hint := await log.hint()) and hint.kind == EXTERNAL:
        record = await application_record(keys, application)
        if record is not None and not record.has_on_reset:
            raise cannot_reset(application)


def cannot_reset(application: str) -> InvalidInputError:
    return InvalidInputError(
        f"only {application} knows what in its store is one shard's state. Give it a method "
        "`on_reset(self, shard)` that deletes that, and restart it; or rewind with --state keep."
    )


async def rewind_shards(
    keys: Keyspace, shards: Sequence[ShardStatus], to: int | None, reset: bool
) -> None:
    """Each does so when it next starts, as those that run do now. This replaces one that waits."""
    value = envelope.encode(Rewind(secrets.token_hex(8), to, reset))
    for first in range(0, len(shards), _SHARDS_AT_A_TIME):
        some = shards[first : first + _SHARDS_AT_A_TIME]
        expect = {_key(one, records.SPECS): one.revision for one in some}
        puts = [Put(_key(one, records.REWINDS), value) for one in some]
        deletes = [Delete(_key(one, records.FAILURES)) for one in some]
        if await keys.transact(expect, [*puts, *deletes]) is None:
            raise ConflictError(
                f"a shard was changed meanwhile, after {first} of these {len(shards)} were "
                "rewound. List the shards, and rewind the others."
            )


async def cancel_rewind(keys: Keyspace, shard: ShardStatus, *, force: bool = False) -> bool:
    """Only with `force` does it do so under a primary, which may be committing the rewind."""
    expect = {} if force else {_key(shard, records.CLAIMS): 0}
    return await keys.transact(expect, [Delete(_key(shard, records.REWINDS))]) is not None


async def await_rewinds(
    keys: Keyspace, shards: Sequence[ShardStatus], seconds: float
) -> list[ShardStatus]:
    """The shards, once each is rewound or has no process that can do it, or after `seconds`."""
    wanted, deadline = {(one.application, one.id) for one in shards}, time.monotonic() + seconds
    since = time.time()
    while True:
        found = [one for one in await list_shards(keys) if (one.application, one.id) in wanted]
        if time.monotonic() > deadline or not any(_is_rewinding(one, since) for one in found):
            return found
        await asyncio.sleep(_POLL_SECONDS)


def _is_rewinding(shard: ShardStatus, since: float) -> bool:
    return shard.rewind is not None and any(
        one.role is not Role.FAILED or one.failure is None or one.failure.time < since
        for one in shard.replicas
    )


def _key(shard: ShardStatus, prefix: str) -> str:
    return f"{shard.application}/{prefix}{shard.id}"
