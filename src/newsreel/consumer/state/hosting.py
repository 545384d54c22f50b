"""What a process gives a store beyond the public interface, and how it attaches one."""

import asyncio
import dataclasses

from newsreel.consumer.recovery.log import RecoveryLog
from newsreel.consumer.state.base import ShardStore, Store, StoreContext
from newsreel.consumer.state.external import ExternalStore


@dataclasses.dataclass(kw_only=True)
class HostedContext(StoreContext):
    """`log` belongs to `loop`, which runs on another thread. An embedded store takes the log."""

    log: RecoveryLog
    loop: asyncio.AbstractEventLoop
    is_log_taken: bool = False


def attach(store: Store, context: HostedContext) -> ShardStore:
    # Its class cannot tell whether it is embedded, since a user's store may wrap one that is.
    shard = store.attach(context)
    if context.is_log_taken:
        return shard
    return ExternalStore(shard, context.shard, context.log, context.loop)
