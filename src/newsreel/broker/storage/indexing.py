"""A broker's journal as the source of its index: its spools, and its files in the stores."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from newsreel.broker.context import Context
from newsreel.broker.replication.core.old_spools import is_over
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.spool.file import SpoolFile
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.listing import BrokerListing
from newsreel.model.epoch import Gap
from newsreel.model.errors import UnavailableError
from newsreel.model.spec import JournalSpec
from newsreel.model.times import MICROS
from newsreel.records.segments import Held, Job
from newsreel.store.base import Buffer

T = TypeVar("T")


class BrokerSource:
    def __init__(
        self, context: Context, name: str, spools: dict[str, Spool], listing: BrokerListing
    ) -> None:
        self.name = name
        self.listing = listing
        self._context = context
        self._spools = spools

    @property
    def stores(self) -> tuple[str, ...]:
        return self._context.stores(self.name)

    @property
    def spec(self) -> JournalSpec | None:
        return self._context.spec(self.name)

    @property
    def gaps(self) -> Sequence[Gap]:
        return self._context.record(self.name).gaps

    @property
    def may_write(self) -> bool:
        return bool(self._context.record(self.name).number)

    @property
    def known_end(self) -> int:
        """How far this broker knows the journal to be committed."""
        record = self._context.record(self.name)
        own = self._spools.get(record.id)
        return own.replica.known if own is not None and own.intact else record.start

    def local_copy(self, offset: int) -> tuple[Spool, SpoolFile, int] | None:
        """A spool that has this byte, its file, and how far it is known to be committed."""
        spans, me = self._context.record(self.name).unstored, self._context.id
        for spool in self._spools.values():
            end = spool.replica.known if spool.intact else 0
            for span in spans:
                if span.epoch == spool.epoch and span.begin <= offset and me in span.members:
                    end = max(end, span.end)
            if offset < end and (file := spool.file_at(offset)) is not None:
                return spool, file, end
        return None

    def held(self, offset: int) -> Held | None:
        if (local := self.local_copy(offset)) is None:
            return None
        spool, file, end = local
        record = self._context.record(self.name)
        if is_over(record, spool.epoch, spool.number):
            # Its span says where it ends. Without one, the store has it, perhaps cut otherwise.
            ends = (one.end for one in record.unstored if one.begin <= offset < one.end)
            end = min(end, next(ends, 0))
        end = min(end, file.end)
        read = functools.partial(_read, self.name, file)
        return Held(file.begin, end, file.times, read) if offset < end else None

    def first_unstored_time(self) -> int:
        files = (file for spool in self._spools.values() for file in spool.files if file.times)
        unstored = (file for file in files if self.listing.index.find(file.begin) is None)
        now = int(self._context.env.time() * MICROS)
        return min([now, *(file.times.micros[0] for file in unstored)])

    def require_settled(self, offset: int) -> None:
        record = self._context.record(self.name)
        own = self._spools.get(record.id)
        stored_end = own.files[0].begin if own is not None and own.intact else record.start
        over = (one for one in self._spools.values() if is_over(record, one.epoch, one.number))
        if (
            (record.number and offset >= stored_end)
            or any(span.begin <= offset < span.end for span in record.unstored)
            or any(spool.file_at(offset) for spool in over)
        ):
            raise UnavailableError(
                f"the records of {self.name!r} cannot be counted until offset {offset} is "
                "stored. The logs of the brokers that hold it say if its store is failing."
            )

    async def run(self, job: Job, function: Callable[[], T]) -> T:
        work, stores = {
            Job.SPOOL: (Work.INDEX, ()),
            Job.LOOK: (Work.INDEX, self.stores),
            Job.HISTORY: (Work.COUNT, self.stores),
            Job.WRITE: (Work.NOTE, self.stores[:1]),
        }[job]
        return await self._context.in_store(work, stores, function)


def _read(journal: str, file: SpoolFile, begin: int, end: int) -> Iterator[Buffer]:
    try:
        yield from file.pieces(begin, end)
    except OSError as error:
        # Most likely it has just been stored.
        raise UnavailableError(f"a spool of {journal!r} cannot be read: {error}") from error
