"""The console's page of shards, groups and pipelines."""

import collections
import time
from typing import TYPE_CHECKING, Any

import msgspec

from newsreel.broker.context import Context
from newsreel.broker.server.rights import Rights
from newsreel.client.counts import lag_fields
from newsreel.gateway.doors import Caller
from newsreel.wire.auth.tokens import Capability

if TYPE_CHECKING:
    from newsreel.consumer.coordination.catalog import ShardStatus
    from newsreel.consumer.coordination.records import Failure
    from newsreel.tables.pipeline_status import PipelineStatus

SHARDS_PER_PAGE = 25
MAX_PIPELINES = 200
MAX_GROUPS = 200
MAX_FAILURES = 5


async def lag(context: Context, caller: Caller, page: int) -> dict[str, Any]:
    from newsreel.consumer.coordination.catalog import add_lag

    shards = await _shards(context, caller)
    shards.sort(key=lambda shard: (not shard.failure, shard.state in ("running", "disabled")))
    page = min(page, max(0, len(shards) - 1) // SHARDS_PER_PAGE)
    shown = shards[page * SHARDS_PER_PAGE :][:SHARDS_PER_PAGE]
    await add_lag(caller.client, shown)
    readable = caller.claims.allows(Capability.READ)
    pipelines = await _pipelines(caller)
    pipelines.sort(key=lambda one: one.state in ("running", "stopped"))
    return {
        "now": time.time(),
        "shards": [_row(shard) for shard in shown],
        "shard_count": len(shards),
        "states": collections.Counter(shard.state for shard in shards),
        "page": page,
        "per_page": SHARDS_PER_PAGE,
        "readable": readable,
        "pipelines": pipelines[:MAX_PIPELINES],
        "pipeline_count": len(pipelines),
    }


async def groups(caller: Caller) -> dict[str, Any]:
    """Those that are furthest behind come first."""
    from newsreel.messages.groups.operations import list_groups

    found = sorted(await list_groups(caller.client), key=lambda one: -(one.lag_seconds or 0))
    rows = [
        {
            "name": group.name,
            "members": len(group.members),
            "sources": [one.journal for one in group.partitions],
            "lag_records": group.lag_records,
            "lag_seconds": group.lag_seconds,
            "error": next((f"{p.journal}: {p.problem}" for p in group.partitions if p.problem), ""),
        }
        for group in found[:MAX_GROUPS]
    ]
    return {"groups": rows, "group_count": len(found)}


async def failures(context: Context, caller: Caller) -> dict[str, Any]:
    """For the first page. A shard's failure outlives its process."""
    found = [
        {"name": shard.application, "detail": f"shard {shard.id}", "failure": _shown(shard.failure)}
        for shard in await _shards(context, caller)
        if shard.failure
    ]
    found += [
        {"name": one.table, "detail": "pipeline", "failure": {"error": one.error}}
        for one in await _pipelines(caller)
        if one.state == "failed"
    ]
    return {"now": time.time(), "failures": found[:MAX_FAILURES], "failure_count": len(found)}


async def _shards(context: Context, caller: Caller) -> "list[ShardStatus]":
    # A broker that nobody watches need not load these.
    from newsreel.consumer.coordination.catalog import list_shards
    from newsreel.consumer.coordination.keys import consumer_keys

    every = await list_shards(consumer_keys(context.mirror.keyspace))
    rights = Rights(context, caller.claims)
    return [shard for shard in every if rights.reaches_application(shard.application)]


async def _pipelines(caller: Caller) -> "list[PipelineStatus]":
    from newsreel.tables.pipeline_status import pipeline_statuses

    return await pipeline_statuses(caller.client) if caller.claims.allows(Capability.READ) else []


def _shown(failure: "Failure") -> dict[str, Any]:
    return msgspec.structs.asdict(failure)


def _row(shard: "ShardStatus") -> dict[str, Any]:
    return {
        "application": shard.application,
        "id": shard.id,
        "state": shard.state,
        "route": [replica.member.id for replica in shard.replicas],
        "sources": shard.spec.journals,
        **lag_fields(shard.lag),
        "failure": _shown(shard.failure) if shard.failure else None,
    }
