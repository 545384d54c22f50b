"""Takes over a journal that Gazette wrote, at the very offset where it ends."""

from msgspec.structs import replace

from newsreel.broker.journal import JournalState, new_epoch_id
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import PRUNED, Gap
from newsreel.model.errors import ArchivedError, DamagedDataError, NewerFormatError, StoreError
from newsreel.model.spec import Change
from newsreel.store import notes

# Epoch 1 is the one before a journal's first byte. This one has ended, and is noted as such.
_ADOPTED_EPOCH = 2


async def adopt(journal: JournalState, head: int | None = None, *, emptied: bool = False) -> bool:
    """Go on at `head`, or at the end of the stored files. False if that might reuse an offset."""
    context, name = journal.context, journal.name
    if journal.record.number or journal.spools or context.is_mounted(name):
        return False
    await journal.listing.refresh()
    if not await is_gazettes(journal):
        return False
    index = journal.listing.index
    start = index.end if head is None else head
    if start < index.end:
        return False
    # Gazette keeps no record of pruning, which is what takes a journal's beginning.
    # But to find no file at all may mean a wrong store, which must not write the history off.
    first = next((file.begin for file in index), start if emptied else 0)
    gaps = (Gap(0, first, PRUNED),) if first else ()
    return await journal.update_record(
        lambda latest: (
            None
            if latest.number
            else replace(
                latest,
                number=_ADOPTED_EPOCH,
                id=new_epoch_id(journal.context.env),
                start=start,
                gaps=gaps,
            )
        )
    )


async def adopt_applied(journal: JournalState, change: Change) -> None:
    try:
        await adopt(journal, change.head, emptied=change.emptied)
    except StoreError as error:
        raise StoreError(
            f"the specs were applied, but {journal.name!r} was not taken over at offset "
            f"{change.head}. Before anything appends to it, mend its store and run `newsreel "
            f"journals apply` on the same file. The cause: {error}"
        ) from None


async def is_gazettes(journal: JournalState) -> bool:
    """Whether no newsreel cluster has written it.

    One marks the store before its first append, and its spools may hold more than the files show.
    """
    context, name = journal.context, journal.name
    stores = {*context.stores(name), context.settings.store}
    return not journal.record.number and not await context.in_store(
        Work.LOOK, stores, lambda: any(_is_marked(store, name) for store in stores)
    )


def _is_marked(store: str, name: str) -> bool:
    try:
        note = notes.read_journal_note(store, name)
        return bool(note and note.number) or notes.read_head_claim(store, name) is not None
    except (ArchivedError, DamagedDataError, NewerFormatError):
        return True
