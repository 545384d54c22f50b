"""What a broker does for a journal's primary: join its epoch, and keep what it sends."""

import functools
from collections.abc import Iterator
from typing import cast

from newsreel.broker.journal import JournalState
from newsreel.broker.replication.append_queue import Requester
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.tails import write_tail
from newsreel.model.epoch import FilePlan, Handover, Span, TailCopy
from newsreel.model.errors import DamagedDataError, StoreError, UnavailableError
from newsreel.store.base import Buffer
from newsreel.store.urls import local_folder
from newsreel.wire import messages as wire

# A piece of a tail, with its packed times unless either broker is of release 0.1.0.
Piece = bytes | tuple[bytes, bytes]


async def join_epoch(journal: JournalState, handover: Handover, plan: FilePlan) -> None:
    """Start a spool with the witness's tail, and return once that is acknowledged."""
    context = journal.context
    if handover.epoch in journal.spools:
        raise UnavailableError(f"broker {context.id!r} was already handed this epoch.")
    context.backlog.count_takeover()
    try:
        spool = Spool.create(context.commits.log, journal.name, handover)
    except OSError as error:
        raise context.disk_health.failed(error) from error
    acknowledger = journal.add_spool(spool)
    try:
        while not spool.replica.fenced and spool.replica.end < handover.end:
            offset = spool.replica.written
            call = wire.Fetch(0, journal.name, handover.parent, offset, handover.end, timed=True)
            if handover.witness == context.id:
                piece = fetch(journal, call)
            else:
                link = await context.peers.link_to(handover.witness)
                piece = await link.call(call, cast(type[Piece], Piece))
            if not spool.replica.fenced:
                data, times = (piece, b"") if isinstance(piece, bytes) else piece
                spool.take_tail(data, plan, handover.end, times)
        if not spool.replica.fenced:
            acknowledger.request()
        while not spool.replica.fenced and spool.acked_index < 0:
            await journal.changed.wait()
        if spool.replica.fenced:
            raise journal.overtaken()
    except BaseException as error:
        # Unanswered, the proposal cannot be recorded.
        withdraw(journal, handover.epoch)
        if isinstance(error, OSError):
            raise context.disk_health.failed(error) from error
        raise


def withdraw(journal: JournalState, epoch: str) -> None:
    if (spool := journal.spools.get(epoch)) is not None and journal.record.id != epoch:
        journal.remove_spool(spool)


def fetch(journal: JournalState, call: wire.Fetch) -> Piece:
    spool = journal.spools.get(call.epoch)
    if spool is None or call.offset >= call.end:
        raise journal.overtaken()
    end = min(call.end, call.offset + wire.MAX_INLINE_BYTES)
    data = bytes(journal.read_spool(spool, call.offset, end))
    return (data, spool.times(call.offset, call.offset + len(data)).pack()) if call.timed else data


async def copy_tail(journal: JournalState, span: Span) -> TailCopy:
    spool = journal.spools.get(span.epoch)
    first = None if spool is None else spool.file_at(span.begin)
    if spool is None or first is None or first.plan is None:
        raise journal.overtaken()
    parts = [(file, max(file.begin, span.begin), min(file.end, span.end)) for file in spool.files]

    def content() -> Iterator[Buffer]:
        for file, begin, end in parts:
            yield from file.pieces(begin, end)

    store = journal.context.stores(journal.name)[0]
    times = spool.times(span.begin, span.end)
    write = functools.partial(write_tail, store, span, first.plan, content, times)
    try:
        return await journal.context.in_store(Work.UPLOAD, [store], write)
    except (DamagedDataError, FileNotFoundError) as error:
        journal.found_damaged(spool, error)
        raise UnavailableError(f"the spool of {journal.name!r} is damaged: {error}") from error


def confirm(journal: JournalState, epoch: str) -> None:
    spool = journal.spools.get(epoch)
    if spool is None or spool.replica.fenced:
        raise UnavailableError(f"{journal.name!r} is changing brokers.")


def replicate(journal: JournalState, primary: Requester, message: wire.Replicate) -> None:
    name, epoch = message.journal, message.epoch
    reason = f"broker {journal.context.id!r} has left its epoch"
    spool = journal.spools.get(epoch)
    if spool is not None:
        before = spool.replica.known
        journal.table_revision = message.table_revision
        try:
            if spool.follow(message.record, message.watermark, watched=bool(journal.tails)):
                acknowledger = journal.acknowledgers[epoch]
                if acknowledger.on_fenced is None:
                    _report_to(primary, journal, spool)
                acknowledger.request()
                if spool.replica.known > before:
                    counters = journal.context.counters
                    counters.followed_commits += 1
                    counters.followed_bytes += spool.replica.known - before
                    journal.committed(spool, before)
                return
        except DamagedDataError:
            reason = f"a record reached broker {journal.context.id!r} damaged"
        except OSError as error:
            reason = f"broker {journal.context.id!r} cannot write to its data folder"
            journal.write_failed(spool, error)
        journal.fence(epoch, reason)
    primary.send(wire.Refused(name, epoch, reason))


def _report_to(primary: Requester, journal: JournalState, spool: Spool) -> None:
    def acked() -> None:
        index, known = spool.acked_index, spool.acked_known
        primary.send(wire.Held(journal.name, spool.epoch, index, known, bool(journal.tails)))

    def fenced(reason: str) -> None:
        primary.send(wire.Refused(journal.name, spool.epoch, reason))

    acknowledger = journal.acknowledgers[spool.epoch]
    acknowledger.on_acked, acknowledger.on_fenced = acked, fenced


def note_stored(journal: JournalState, message: wire.Stored) -> None:
    fragment, context = message.fragment, journal.context
    # Only the default store was checked to be shared when this broker joined.
    folder = None if not journal.fragment_spec.stores else local_folder(fragment.store)
    if folder is not None and not (folder / fragment.path).exists():
        cause = f"{fragment.store} lacks here what the primary stored in it"
        context.warn(
            f"free the spool of {journal.name!r}", StoreError(f"{cause}. Share the folder.")
        )
        return
    journal.listing.add(fragment)
    if (spool := journal.spools.get(message.epoch)) is not None:
        spool.drop_stored(fragment.end)
