"""One journal at one broker: its spools, its files in the store, and who waits on them."""

import contextlib
import errno
import logging
from collections.abc import Callable, Iterable
from typing import Protocol

from newsreel.broker.context import Context
from newsreel.broker.replication.core.old_spools import is_over
from newsreel.broker.scheduling import Signal
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.spool.group_commit import Acknowledger
from newsreel.broker.spool.recovery import recover
from newsreel.broker.storage.indexing import BrokerSource
from newsreel.broker.storage.listing import BrokerListing
from newsreel.cluster.keyspace.base import Put
from newsreel.model import envelope
from newsreel.model.environment import Environment
from newsreel.model.epoch import EpochRecord, FilePlan, Span, Testimony
from newsreel.model.errors import DamagedDataError, NewsreelError, UnavailableError
from newsreel.model.spec import FragmentSpec
from newsreel.records.seeker import Seeker
from newsreel.store.base import Buffer
from newsreel.wire.errors import StrandedError
from newsreel.wire.link import Link

log = logging.getLogger(__name__)

_MAX_PUSH_BYTES = 256 << 10


class Tail(Protocol):
    """A reader that has all that is committed, and waits for more."""

    def offer(self, offset: int, data: Buffer, spool: Spool) -> None:
        """Take the newly committed bytes, or else wake up and read them."""

    def nudge(self) -> None:
        """Look again at where the next bytes are."""


def new_epoch_id(env: Environment) -> str:
    return env.token_hex(12)


def spans_to_settle(record: EpochRecord, member: str) -> list[Span]:
    """Those that the member holds, and those with a copy in the store, which anyone may settle."""
    return [span for span in record.unstored if span.copy or member in span.members]


class JournalState:
    """What the journal's primary, uploader and readers share. It knows none of them."""

    def __init__(self, context: Context, name: str, wake_uploader: Callable[[], None]) -> None:
        self.context = context
        self.name = name
        self.spools: dict[str, Spool] = {}
        self.acknowledgers: dict[str, Acknowledger] = {}
        # For each spool whose epoch this process led, the links to the other members.
        self.followers: dict[str, tuple[Link, ...]] = {}
        self.listing = BrokerListing(context, name)
        self.source = BrokerSource(context, name, self.spools, self.listing)
        self.seeker = Seeker(self.source)
        self.tails: dict[Tail, None] = {}
        # Fires for any change but a commit, which only `tails` hear of.
        self.changed = Signal()
        self.upload_error: NewsreelError | None = None
        self.wake_uploader = wake_uploader
        # That of its table's record at the primary, which may be ahead of this broker.
        self.table_revision = 0

    @property
    def record(self) -> EpochRecord:
        return self.context.record(self.name)

    @property
    def fragment_spec(self) -> FragmentSpec:
        spec = self.context.spec(self.name)
        return FragmentSpec() if spec is None else spec.fragment

    @property
    def listed_head(self) -> int:
        """Where a journal ends whose store another cluster may write, by the last listing."""
        record = self.record
        return max([record.start, self.listing.index.end, *(gap.end for gap in record.gaps)])

    def overtaken(self) -> UnavailableError:
        return UnavailableError(f"another broker took {self.name!r} over first.")

    def stranded(self, offset: int, holders: Iterable[str]) -> StrandedError:
        return StrandedError(
            f"offset {offset} of {self.name!r} is not stored yet, and its brokers "
            f"({', '.join(holders)}) are away or have lost it. Start one of them on its data "
            f"folder, or give it up with `newsreel journals reset-head {self.name}`."
        )

    def new_plan(self) -> FilePlan:
        spec = self.fragment_spec
        return FilePlan(self.context.env.time(), spec.compression_codec, spec.path_postfix_template)

    def own_spans(self) -> list[Span]:
        return [span for span in self.record.unstored if self.context.id in span.members]

    def may_salvage(self, offset: int) -> bool:
        """Whether a spool here, from an epoch that is over, may yet give the store this much."""
        record = self.record
        over = (s for s in self.spools.values() if is_over(record, s.epoch, s.number))
        return any(offset < spool.files[-1].end for spool in over)

    async def update_record(self, change: Callable[[EpochRecord], EpochRecord | None]) -> bool:
        """Compare-and-set until it holds. False if `change` declines, by returning None."""
        epochs, mirror = self.context.epochs, self.context.mirror
        while True:
            self.context.require_readable(self.name)
            current = self.record
            changed = change(current)
            if changed is None or changed == current:
                return changed is not None
            put = Put(epochs.key(self.name), envelope.encode(changed))
            revision = await self.context.writes.put(put, epochs.revision(self.name))
            if revision is not None:
                await mirror.reach(revision)
                return True
            await mirror.catch_up()

    def add_spool(self, spool: Spool) -> Acknowledger:
        self.spools[spool.epoch] = spool
        acknowledger = Acknowledger(
            spool, self.context.commits, self.changed.fire, self.write_failed
        )
        self.acknowledgers[spool.epoch] = acknowledger
        return acknowledger

    def remove_spool(self, spool: Spool, *, keep_evidence: bool = False) -> None:
        if self.spools.get(spool.epoch) is spool:
            self._forget(spool)
            spool.delete(keep_evidence=keep_evidence)
            self.changed.fire()

    def fence(self, epoch: str, reason: str) -> Testimony | None:
        spool = self.spools.get(epoch)
        if spool is None:
            return None
        testimony = spool.testify()
        acknowledger = self.acknowledgers[epoch]
        on_fenced, acknowledger.on_fenced = acknowledger.on_fenced, None
        if on_fenced is not None:
            on_fenced(reason)
        self.announce_change()
        return testimony

    def fence_all(self, reason: str) -> None:
        for epoch in list(self.spools):
            self.fence(epoch, reason)

    def announce_change(self) -> None:
        self.changed.fire()
        for tail in self.tails:
            tail.nudge()

    def write_failed(self, spool: Spool, error: OSError) -> None:
        """End the spool's epoch. Its state in memory may have run ahead of its files."""
        self._reload(spool, str(self.context.disk_health.failed(error)))

    def found_damaged(self, spool: Spool, error: Exception) -> None:
        """It is judged only once the write-ahead log has had its chance to mend it."""
        if not self.context.commits.mend(spool):
            self._reload(spool, str(error))

    def _reload(self, spool: Spool, reason: str) -> None:
        """End a spool's epoch after an error, and believe only what the disk now holds."""
        if self.spools.get(spool.epoch) is not spool:
            return
        log.error("The spool of %r failed: %s", self.name, reason)
        self.fence(spool.epoch, reason)
        with contextlib.suppress(OSError):
            spool.close()
        try:
            fresh = recover(self.context.commits.log, [file.name for file in spool.files])
        except OSError:
            fresh = None
        if fresh is None:
            self._forget(spool)
        else:
            self.followers.pop(spool.epoch, None)
            fresh.intact &= spool.intact
            fresh.knows_end &= spool.knows_end
            fresh.replica.learn(min(spool.replica.known, fresh.replica.end))
            self.add_spool(fresh)
        self.wake_uploader()

    def read_spool(self, spool: Spool, offset: int, end: int) -> Buffer:
        """Some bytes from `offset`, at most up to `end`."""
        file = spool.file_at(offset)
        if file is not None:
            try:
                return file.read(offset, file.piece_end(offset, min(end, file.end)))
            except (DamagedDataError, OSError) as error:
                if _is_damage(error):
                    self.found_damaged(spool, error)
        raise UnavailableError(
            f"broker {self.context.id!r} cannot read its copy of {self.name!r} at offset {offset}."
        )

    def add_tail(self, tail: Tail) -> None:
        """A follower's first reader asks the primary for any watermark that it has held back."""
        self.tails[tail] = None
        if len(self.tails) == 1:
            for epoch, spool in self.spools.items():
                replica = spool.replica
                if replica.known < replica.end and not (replica.fenced or epoch in self.followers):
                    self.acknowledgers[epoch].on_acked()

    def committed(self, spool: Spool, before: int) -> None:
        """The spool's watermark has moved on from `before`."""
        data: Buffer = spool.take_kept(before)
        if not self.tails:
            return
        if not data and spool.replica.known - before <= _MAX_PUSH_BYTES:
            with contextlib.suppress(UnavailableError):
                data = self.read_spool(spool, before, spool.replica.known)
        # A partial push would leave a reader waiting for bytes that are already there.
        whole = before + len(data) == spool.replica.known
        for tail in tuple(self.tails):
            tail.offer(before, data if whole else b"", spool)

    def _forget(self, spool: Spool) -> None:
        del self.spools[spool.epoch], self.acknowledgers[spool.epoch]
        self.followers.pop(spool.epoch, None)


def _is_damage(error: Exception) -> bool:
    """Running out of descriptors or memory says nothing against the spool."""
    return not isinstance(error, OSError) or error.errno in (errno.EIO, errno.ENOENT)
