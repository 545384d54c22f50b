"""Where a journal goes on whose epoch record is lost, by what a store says of it."""

from msgspec.structs import replace

from newsreel.broker.context import Context
from newsreel.broker.journal import JournalState, new_epoch_id
from newsreel.broker.replication.core.takeover import reset
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import EpochRecord
from newsreel.model.fragment import Fragment
from newsreel.model.spec import JournalSpec
from newsreel.store import notes
from newsreel.store.fragments import list_fragments
from newsreel.store.notes import HeadClaim, JournalNote


async def restore_log(journal: JournalState, store: str) -> None:
    """A coordinator's, unless this cluster has written its own."""
    context, name = journal.context, journal.name
    if context.record(name).number:
        return
    note = await context.in_store(
        Work.UPKEEP, [store], lambda: notes.read_journal_note(store, name)
    )
    stores = note.stores(store) if note else (store,)
    files, claims = await history(context, stores, name)
    if not (note or files or claims):
        return
    note = note or JournalNote(JournalSpec(name))
    await context.begin_writing([context.settings.store])
    record, _ = continuation(context, note, claims, max((one.end for one in files), default=0))
    if stores != (context.settings.store,):
        named = dict.fromkeys((context.settings.store, *stores))
        record = replace(record, stores=tuple(map(context.policy.as_in_a_spec, named)))
    await journal.update_record(lambda latest: None if latest.number else record)


async def history(
    context: Context, stores: tuple[str, ...], name: str
) -> tuple[list[Fragment], list[HeadClaim]]:
    def read() -> tuple[list[Fragment], list[HeadClaim]]:
        claims = (notes.read_head_claim(one, name) for one in stores)
        return list_fragments(stores, name), [one for one in claims if one]

    return await context.in_store(Work.UPKEEP, stores, read)


def continuation(
    context: Context, note: JournalNote, claims: list[HeadClaim], reached: int
) -> tuple[EpochRecord, str]:
    """The old head is certain only if the epoch was closed, and never opened again."""
    noted = EpochRecord(number=note.number, start=note.start, gaps=note.gaps)
    reopened = any(claim.number >= note.number for claim in claims)
    if note.append_state is not None and not reopened and reached <= note.start:
        epoch = new_epoch_id(context.env) if note.number else ""
        return replace(noted, id=epoch, append_state=note.append_state), "restored"
    seen = [reached, *(claim.start for claim in claims), *(gap.end for gap in note.gaps)]
    return reset(noted, new_epoch_id(context.env), max(seen)), "reset"
