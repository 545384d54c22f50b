"""Which part of a broker answers each native call, within the caller's rights."""

import msgspec
from msgspec.structs import replace

from newsreel.broker.broker import Broker
from newsreel.broker.catalog.restoring import refuse_to_reset, restore
from newsreel.broker.groups.coordinator import answer_for_groups
from newsreel.broker.replication import follower
from newsreel.broker.scheduling import in_turns
from newsreel.broker.server import commits
from newsreel.broker.server.activity import report_activity
from newsreel.broker.server.rights import Rights
from newsreel.broker.storage.checks import check_stores, diagnose
from newsreel.broker.storage.pruning import prune, prune_deleted
from newsreel.cluster.keyspace.served import serve_consumer_keys
from newsreel.model.errors import JournalNotFoundError, ProtocolError
from newsreel.model.names import COORDINATORS_FOLDER
from newsreel.model.spec import Change, spec_too_large
from newsreel.wire import messages as wire


async def answer(broker: Broker, rights: Rights, call: wire.Call) -> object:
    """Any call but an append or a read. Its kind has been checked against the rights."""
    context, views = broker.context, broker.views
    if isinstance(call, wire.Prune) and call.deleted:
        if not rights.reaches_deleted(call.journal):
            raise rights.refusal(call.journal)
        return await prune_deleted(broker.journal(call.journal), call)
    if (name := getattr(call, "journal", None)) is not None:
        try:
            await rights.find(name, type(call))
        except JournalNotFoundError:
            if isinstance(call, wire.Describe) and call.missing_ok:
                return None
            raise
    match call:
        case wire.Apply():
            changes = [_decode_change(one, call.version) async for one in in_turns(call.changes)]
            return await broker.apply(changes, call.dry_run, rights.check_change)
        case wire.ChangeTable():
            await rights.check_table(call)
            return await broker.catalog.tables.answer(call)
        case wire.ListJournals():
            return await views.page(rights.within(call.selector), call.after)
        case wire.ListDeleted():
            return await views.deleted(call.prefix, call.after, rights.reaches_deleted)
        case wire.Describe():
            return await views.describe(call.journal, call.missing_ok)
        case wire.ListBrokers():
            found = await views.brokers()
            return [replace(b, primaries=0, replicas=0) if rights.narrow else b for b in found]
        case wire.Shrink():
            return await context.size.shrink()
        case wire.ViewCluster():
            return await views.cluster(call.after)
        case wire.Locate():
            return await views.locate(call.journal, call.revision)
        case wire.Open():
            opened = await (await broker.find(call.journal)).open()
            return replace(opened, max_append=context.settings.staging.max_append)
        case wire.Commit():
            return await commits.commit(broker, rights, call)
        case wire.Recall():
            return await commits.recall(broker, rights, call)
        case wire.Stat() if call.settled:
            return await (await broker.find(call.journal)).settled_head(call.settled)
        case wire.Stat():
            return await (await broker.find(call.journal)).head()
        case wire.Seek() | wire.ListMarks() | wire.ReadTimes():
            return await (await broker.find(call.journal)).seek(call)
        case wire.ListFragments():
            seconds = min(call.sign_seconds, rights.sign_seconds)
            journal = await broker.find(call.journal)
            return await journal.fragments(call.offset, seconds, call.limit, call.expire)
        case wire.Flush():
            await (await broker.find(call.journal)).flush(call.end)
        case wire.ResetHead():
            journal = await broker.find(call.journal)
            await refuse_to_reset(context, call.journal)
            before = journal.record
            head = await journal.reset_head()
            is_reset = any(gap.epoch == before.id for gap in journal.record.gaps if gap.epoch)
            if is_reset and rights.reaches(COORDINATORS_FOLDER, wire.ResetHead):
                await broker.coordinators.give_up_on(before.members)
            return head
        case wire.Suspend():
            return await (await broker.find(call.journal)).suspend(call.force)
        case wire.Prune():
            return await prune(await broker.find(call.journal), call)
        case wire.Restore():
            return await restore(broker, call)
        case wire.CheckStores():
            return await check_stores(context, broker.catalog, rights.within(call.selector))
        case wire.CheckStore():
            url = context.policy.resolve(call.url)
            await rights.check_store(url, probes_folder=call.delete_under is not None)
            return await diagnose(context, url, delete_under=call.delete_under)
        case wire.ConsumerKeys():
            leases = [entry.lease for entry in context.members.entries.values()]
            return await serve_consumer_keys(
                context.mirror, call.request, call.writes, rights.reaches_application, leases
            )
        case wire.GroupHeartbeat() | wire.ListGroups() | wire.RewindGroup() | wire.DeleteGroup():
            return await answer_for_groups(broker.coordinators, rights, call)
        # A deleted journal has no spec, and its epoch must still be closed.
        case wire.Fence():
            testimony = broker.journal(call.journal).fence(call.epoch, "it was taken over")
            return [] if testimony is None else [testimony]
        case wire.Hand():
            await follower.join_epoch(broker.journal(call.journal), call.handover, call.plan)
        case wire.Fetch():
            return follower.fetch(broker.journal(call.journal), call)
        case wire.CopyTail():
            return await follower.copy_tail(broker.journal(call.journal), call.span)
        case wire.Confirm():
            follower.confirm(broker.journal(call.journal), call.epoch)
        case wire.ReportActivity():
            return report_activity(broker)
    return None


def _decode_change(encoded: bytes, version: int) -> Change:
    if len(encoded) > wire.MAX_CHANGE_BYTES:
        raise spec_too_large()
    try:
        change = msgspec.msgpack.decode(encoded, type=Change)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"a journal's spec does not decode: {error}") from None
    if change.spec is not None and version == 1:
        return replace(change, spec=change.spec._from_version_1())
    return change
