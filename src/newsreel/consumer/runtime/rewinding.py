"""How a new primary makes a rewind that waits: as part of its first commit."""

from msgspec.structs import replace

from newsreel.consumer.coordination.records import REWINDS, Rewind, decode
from newsreel.consumer.coordination.rewinds import cannot_reset
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.key_shares import unsifted
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.runtime.sources import Sources
from newsreel.consumer.runtime.transactions import Transactions
from newsreel.consumer.spec import ShardSpec
from newsreel.consumer.state import FencedError
from newsreel.consumer.state.hosting import HostedContext
from newsreel.messages.subscribe.starts import resolve
from newsreel.model.units import as_datetime


class NeedsEmptyStateError(Exception):
    """Embedded state is to be reset, so it must be attached again, to start empty."""


def begin_rewind(
    process: ProcessContext,
    spec: ShardSpec,
    transactions: Transactions,
    context: HostedContext,
    is_new: bool,
) -> bool:
    """On the shard's thread, once the state is fenced. False if there is none to make."""
    old = transactions.checkpoint
    entry = process.start(process.keys.get(REWINDS + spec.id)).result()
    rewind = decode(entry, Rewind) if entry else None
    if rewind is not None and rewind.id == old.rewind:
        rewind = None
    reset = rewind is not None and rewind.reset and not is_new
    if context.is_log_taken and reset != context.starts_empty:
        raise NeedsEmptyStateError if reset else FencedError("its rewind was replaced.")
    if rewind is None:
        return False
    by_hook = reset and not context.is_log_taken
    if by_hook and not process.definition.record.has_on_reset:
        raise cannot_reset(process.definition.name)
    transactions.rewind(process.start(_rewound(process, spec, old, rewind)).result(), by_hook)
    return True


async def _rewound(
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
