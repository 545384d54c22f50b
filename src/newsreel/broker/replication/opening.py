"""What the store is asked, and told, before a closed journal is opened."""

import asyncio
import contextlib
import functools

from newsreel.broker.journal import JournalState, new_epoch_id
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import ArchivedError, DamagedDataError, HeadUnknownError
from newsreel.store import notes

_STORE_CHECK_SECONDS = 2.0


async def check_history(journal: JournalState, *, thorough: bool) -> None:
    """Raise if a closed journal has gone further than its record, which was then lost."""
    record = journal.record
    if thorough:
        await journal.listing.refresh()
    elif not journal.listing.is_fresh(journal.fragment_spec.refresh_interval):
        await journal.listing.peek()
    await _judge(journal, record, await _read_claims(journal))


async def prepare_to_open(journal: JournalState) -> int:
    """Returns the number of the closed epoch that may now be opened.

    It takes a few requests however long the history is, in threads that nothing else uses.
    """
    record, listing = journal.record, journal.listing
    await journal.context.require_vacant(journal.context.stores(journal.name)[0])
    looking = listing.look_beyond(record.start) if record.number else listing.peek()
    claims, seen_all = await asyncio.gather(_read_claims(journal), looking)
    # Every opening leaves a claim, so an earlier one shows that this epoch was never opened.
    last = claims[0]
    never_opened = last is not None and not last.mended and last.number < record.number
    if record.number and not (seen_all or never_opened):
        # This only guards against a keyspace restored from a backup, and may be slow.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STORE_CHECK_SECONDS):
                await listing.refresh(journal.fragment_spec.refresh_interval)
    await _judge(journal, record, claims)
    if journal.record.id != record.id:
        return record.number  # The epoch has changed, so the caller will ask again.
    store = journal.context.stores(journal.name)[0]
    await journal.context.begin_writing([store])
    if not record.number:
        first = EpochRecord(number=1, id=new_epoch_id(journal.context.env))
        await journal.update_record(lambda latest: None if latest.number else first)
    # Once this is written, the store no longer takes the closed epoch's end for the head.
    claim = notes.HeadClaim(journal.name, journal.record.start, journal.record.number)
    write = functools.partial(notes.write_head_claim, store, claim, was_read=True)
    await journal.context.in_store(Work.OPEN, [store], write)
    return claim.number


def highest_known(journal: JournalState) -> int:
    watermarks = (spool.replica.known for spool in journal.spools.values())
    return max([journal.listing.index.end, *watermarks])


async def claimed_start(journal: JournalState) -> int | None:
    return max((claim.start for claim in await _read_claims(journal) if claim), default=None)


async def _judge(
    journal: JournalState, record: EpochRecord, claims: list[notes.HeadClaim | None]
) -> None:
    later = (one.number > record.number or one.start > record.start for one in claims if one)
    claimed = any(later) if record.number else any(claims)
    if not claimed and highest_known(journal) <= record.start:
        return
    # Another broker may have opened the journal a moment ago.
    await journal.context.catch_up()
    if journal.record.id == record.id:
        cause, remedy = "etcd was wiped or Gazette wrote it", "restore` or `reset-head"
        if record.number:  # A restore would leave it as it is.
            cause, remedy = "a newer store was copied in, or etcd put back", "reset-head"
        raise HeadUnknownError(
            f"{journal.name!r} has history that the keyspace does not record, as after "
            f"{cause}. Make sure that no other cluster writes it. Then, so that no offset is "
            f"used twice, run `newsreel journals {remedy} {journal.name}`.",
            journal=journal.name,
            epoch=record.id,
        )


async def _read_claims(journal: JournalState) -> list[notes.HeadClaim | None]:
    """One for each store. One that cannot be read shows only that the journal was written."""
    name, stores = journal.name, journal.context.stores(journal.name)

    def read(store: str) -> notes.HeadClaim | None:
        try:
            return notes.read_head_claim(store, name)
        except (ArchivedError, DamagedDataError):
            return notes.HeadClaim(name, 0, 0, mended=True)

    return await journal.context.in_store(Work.OPEN, stores, lambda: list(map(read, stores)))
