"""Rebuilds the catalog from the notes in a store, or mounts another cluster's journals from it."""

import asyncio

from msgspec.structs import replace

from newsreel.broker.broker import Broker
from newsreel.broker.context import Context
from newsreel.broker.journal import new_epoch_id
from newsreel.broker.replication.core.takeover import reset
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import InvalidInputError, NewerFormatError, StoreError
from newsreel.model.fragment import Fragment
from newsreel.model.gaps import with_pruned
from newsreel.model.spec import Change, Flags, JournalSpec
from newsreel.model.values import Restored
from newsreel.store import notes
from newsreel.store.base import Blob
from newsreel.store.fragments import list_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.notes import HeadClaim, JournalNote
from newsreel.store.urls import normalise
from newsreel.wire.messages import Restore

_NOTES_PER_PAGE = 100


async def restore(broker: Broker, request: Restore) -> tuple[list[Restored], str]:
    """One page of journals, and where the next begins; "" after the last."""
    context = broker.context
    store = normalise(request.store) if request.store else context.settings.store
    blobs = await context.in_store(Work.UPKEEP, [store], lambda: notes.list_journal_notes(store))
    lone = []
    if not request.read_only:
        lone = await context.in_store(Work.UPKEEP, [store], lambda: notes.list_lone_claims(store))
    if not blobs and not lone:
        raise InvalidInputError(
            f"{store} has no record of any journal. Name the store that the cluster was given "
            "with --store, not a folder inside it."
        )
    if not (request.read_only or request.dry_run):
        await context.begin_writing([store])
    # Their paths sort before those of the notes.
    left = [blob for blob in lone if blob.path > request.after][:_NOTES_PER_PAGE]
    if left and not request.dry_run:
        await context.mirror.catch_up()
        await asyncio.gather(*(_remember_deleted(broker, request, store, one) for one in left))
        return [], left[-1].path if blobs or left[-1] != lone[-1] else ""
    page = [blob for blob in blobs if blob.path > request.after][:_NOTES_PER_PAGE]
    found = await context.in_store(
        Work.UPKEEP, [store], lambda: notes.read_journal_notes(store, page)
    )
    await context.mirror.catch_up()
    wanted = [note for note in found if note and request.selector.selects(note.spec)]
    outcomes = await asyncio.gather(*(_try_one(broker, request, store, one) for one in wanted))
    return outcomes, page[-1].path if page and page[-1] != blobs[-1] else ""


async def _remember_deleted(broker: Broker, request: Restore, store: str, blob: Blob) -> None:
    """Give a deleted journal a record again, so that its name can be used and its files erased."""
    context = broker.context
    claim = await context.in_store(Work.UPKEEP, [store], lambda: notes.read_lone_claim(store, blob))
    if claim is None or not request.selector.selects(JournalSpec(name := claim.journal)):
        return
    if name in context.specs or context.record(name).number or not context.is_readable(name):
        return
    files = await context.in_store(Work.UPKEEP, [store], lambda: list_fragments([store], name))
    # Where it ended is not known, but nobody wanted what no file has.
    record = reset(
        EpochRecord(), new_epoch_id(context.env), max([claim.start, *(one.end for one in files)])
    )
    gaps = with_pruned((), FragmentIndex(files).missing(0, record.start))
    stores = () if store == context.settings.store else (context.policy.as_in_a_spec(store),)
    record = replace(record, gaps=gaps, stores=stores)
    await broker.journal(name).update_record(lambda latest: None if latest.number else record)


async def _try_one(broker: Broker, request: Restore, store: str, note: JournalNote) -> Restored:
    """One journal's broken store or refused spec must not keep the others from coming back."""
    try:
        return await _restore_one(broker, request, store, note)
    except (StoreError, InvalidInputError, NewerFormatError) as error:
        return Restored(note.spec.name, "failed", None, str(error))


async def _restore_one(broker: Broker, request: Restore, store: str, note: JournalNote) -> Restored:
    context, spec, name = broker.context, note.spec, note.spec.name
    context.require_readable(name)
    exists, revision = name in context.specs, context.specs.revision(name)
    # A deleted journal's record would make the store's files count as ours, to write and prune.
    if context.record(name).number or (exists and request.read_only):
        return Restored(name, "exists" if exists else "deleted", None)
    stores = note.stores(store)
    files, claims = await context.in_store(
        Work.UPKEEP,
        stores,
        lambda: (
            list_fragments(stores, name),
            [notes.read_head_claim(one, name) for one in stores],
        ),
    )
    if request.read_only or _has_moved(context, spec, store, files):
        named = tuple(map(context.policy.as_in_a_spec, stores))
        spec = replace(spec, fragment=replace(spec.fragment, stores=named))
    stored_end = max((file.end for file in files), default=0)
    # A journal that the old cluster only mounted is still another's.
    if request.read_only or (spec.flags == Flags.O_RDONLY and not note.number):
        fragment = replace(spec.fragment, retention=0)
        spec = replace(spec, flags=Flags.O_RDONLY, fragment=fragment, replication=None, home=())
        record, outcome = EpochRecord(gaps=note.gaps), "mounted"
    else:
        record, outcome = _continuation(context, note, [one for one in claims if one], stored_end)
    if exists and not record.number:
        return Restored(name, "exists", None)
    if not request.dry_run:
        # A mount that is taken over gets back its flags and retention.
        if not exists or context.is_mounted(name):
            await broker.catalog.apply([Change(name, spec, revision)], dry_run=False)
        # The spec goes first: a record with none is a deleted journal's, whose note is removed.
        await broker.journal(name).update_record(lambda latest: None if latest.number else record)
    return Restored(name, outcome, record.start if record.number else stored_end)


def _has_moved(context: Context, spec: JournalSpec, store: str, files: list[Fragment]) -> bool:
    """Whether the spec as it stands would miss the files in `store`, as in a copied bucket."""
    if not spec.fragment.stores:
        return store != context.settings.store
    named = (normalise(context.policy.resolve(url)) for url in spec.fragment.stores)
    return store not in named and any(file.store == store for file in files)


def _continuation(
    context: Context, note: JournalNote, claims: list[HeadClaim], stored_end: int
) -> tuple[EpochRecord, str]:
    """The old head is certain only if the epoch was closed, and never opened again."""
    noted = EpochRecord(number=note.number, start=note.start, gaps=note.gaps)
    reopened = any(claim.number >= note.number for claim in claims)
    if note.append_state is not None and not reopened and stored_end <= note.start:
        epoch = new_epoch_id(context.env) if note.number else ""
        return replace(noted, id=epoch, append_state=note.append_state), "restored"
    seen = [stored_end, *(claim.start for claim in claims), *(gap.end for gap in note.gaps)]
    return reset(noted, new_epoch_id(context.env), max(seen)), "reset"
