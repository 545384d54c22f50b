"""The checkpoint that a rewind starts a shard from."""

from msgspec.structs import replace

from newsreel.consumer.coordination.records import Rewind
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.key_shares import unsifted
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.runtime.sources import Sources
from newsreel.consumer.spec import ShardSpec
from newsreel.messages.subscribe.starts import resolve
from newsreel.model.units import as_datetime


async def rewound(
    process: ProcessContext, spec: ShardSpec, old: Checkpoint, rewind: Rewind
) -> Checkpoint:
    """It holds the rewind's id, so whoever recovers it does not rewind a second time."""
    sources = Sources(process)
    found, shares = await sources.judge(spec, {}, {})
    if rewind.reset:
        old = Checkpoint()
    else:
        # State that is of other keys, or of an earlier table, does not become right by this.
        offsets = {name: position.offset for name, position in old.sources.items()}
        _, kept = await sources.judge(spec, old.shares, offsets)
        shares |= {table: share for table, share in kept.items() if not share.sifts}
    read = {*spec.journals, *unsifted(shares)}
    journals = [journal for _, journal in found if journal.name in read]
    start = "beginning" if rewind.time is None else as_datetime(rewind.time)
    positions = await resolve(process.client, journals, start)
    return replace(
        old,
        sources=old.sources | positions,
        read_through=old.read_through | {name: one.offset for name, one in positions.items()},
        shares=shares,
        watermark=None,
        rewind=rewind.id,
    )
