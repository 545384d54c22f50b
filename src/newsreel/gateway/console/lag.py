"""The console's page of shards and pipelines."""

import collections
import time
from typing import TYPE_CHECKING, Any

from newsreel.broker.context import Context
from newsreel.broker.server.rights import Rights
from newsreel.client.counts import lag_fields
from newsreel.gateway.doors import Caller
from newsreel.wire.auth.tokens import Capability

if TYPE_CHECKING:
    from newsreel.consumer.coordination.catalog import ShardStatus

SHARDS_PER_PAGE = 25
MAX_PIPELINES = 200


async def lag(context: Context, caller: Caller, page: int) -> dict[str, Any]:
    # A broker that nobody watches need not load these.
    from newsreel.consumer.coordination.catalog import add_lag, list_shards
    from newsreel.consumer.coordination.keys import consumer_keys
    from newsreel.tables.pipeline_status import pipeline_statuses

    every = await list_shards(consumer_keys(context.mirror.keyspace))
    rights = Rights(context, caller.claims)
    shards = [shard for shard in every if rights.reaches_application(shard.application)]
    shards.sort(key=lambda shard: shard.state in ("running", "disabled"))
    page = min(page, max(0, len(shards) - 1) // SHARDS_PER_PAGE)
    shown = shards[page * SHARDS_PER_PAGE :][:SHARDS_PER_PAGE]
    await add_lag(caller.client, shown)
    readable = caller.claims.allows(Capability.READ)
    pipelines = await pipeline_statuses(caller.client) if readable else []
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


def _row(shard: "ShardStatus") -> dict[str, Any]:
    return {
        "application": shard.application,
        "id": shard.id,
        "state": shard.state,
        "route": [replica.member.id for replica in shard.replicas],
        "sources": shard.spec.journals,
        **lag_fields(shard.lag),
        "error": str(shard.failure or ""),
    }
