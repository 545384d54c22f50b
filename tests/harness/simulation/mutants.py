"""The protocol with one rule taken out. Each patches real classes through `monkeypatch`."""

from msgspec.structs import replace

from newsreel.broker.hosted_journal import HostedJournal
from newsreel.broker.journal import JournalState
from newsreel.broker.replication import follower
from newsreel.broker.replication.cluster_size import ClusterSize
from newsreel.broker.replication.core import old_spools
from newsreel.broker.replication.core.append_state import AppendState
from newsreel.broker.replication.core.commit_state import CommitState
from newsreel.broker.replication.core.takeover import Takeover
from newsreel.broker.server.reads import ReadStream
from newsreel.broker.spool import recovery, wal
from newsreel.broker.spool.file import SpoolFile
from newsreel.broker.spool.group_commit import GroupCommit
from newsreel.broker.storage.indexing import BrokerSource
from newsreel.broker.storage.table_notes import NotedTables
from newsreel.cluster import membership
from newsreel.model.epoch import TailCopy
from newsreel.model.table import TableRecord


def no_fence(monkeypatch):
    """A member testifies, and then goes on taking the old epoch's records."""
    real = JournalState.fence

    def fence(journal, epoch, reason):
        spool = journal.spools.get(epoch)
        if spool is None or reason not in ("it was taken over", "a new epoch is starting"):
            return real(journal, epoch, reason)
        fenced = spool.replica.fenced
        testimony = spool.testify()
        spool.replica.fenced = fenced
        return testimony

    monkeypatch.setattr(JournalState, "fence", fence)


def no_hand_over(monkeypatch):
    """The new epoch begins at the witness's watermark, without the tail beyond it."""
    _alter_testimony(monkeypatch, lambda said: replace(said, end=said.known))


def tail_not_copied(monkeypatch):
    """A close that finds a tail leaves it on its witness's disk."""
    monkeypatch.setattr(
        follower, "write_tail", lambda store, span, plan, *_: TailCopy("none", plan)
    )


def one_copy_will_do(monkeypatch):
    monkeypatch.setattr(ClusterSize, "fewest_replicas", lambda size, spec: 1)


def sick_brokers_keep_their_journals(monkeypatch):
    monkeypatch.setattr(membership, "sick_members", lambda members: {})


def recorded_before_all_hold_the_tail(monkeypatch):
    """A takeover hands the tail to its proposer, and takes the other members to have it."""
    real = Takeover._hand

    def hand(takeover, witness, seen):
        effects = real(takeover, witness, seen)
        if seen.known == seen.end or not takeover.members:
            return effects
        takeover._unhanded = {takeover._proposer}
        takeover._is_relayed = False
        return effects[:1]

    monkeypatch.setattr(Takeover, "_hand", hand)


def no_upload_rule(monkeypatch):
    """A fragment is uploaded as soon as the primary alone knows that it is committed."""
    monkeypatch.setattr(CommitState, "settled", property(lambda state: state.replica.known))


def no_deduplication(monkeypatch):
    monkeypatch.setattr(AppendState, "outcomes", lambda append_state, writer: ())


def writers_not_handed_over(monkeypatch):
    _alter_testimony(
        monkeypatch, lambda s: replace(s, append_state=replace(s.append_state, writers=()))
    )


def registers_not_handed_over(monkeypatch):
    _alter_testimony(
        monkeypatch, lambda s: replace(s, append_state=replace(s.append_state, registers={}))
    )


def time_not_handed_over(monkeypatch):
    _alter_testimony(
        monkeypatch, lambda s: replace(s, append_state=replace(s.append_state, time=0))
    )


def tail_without_its_times(monkeypatch):
    real = follower.fetch
    monkeypatch.setattr(follower, "fetch", lambda journal, call: real(journal, call)[0])


def counted_past_unstored_bytes(monkeypatch):
    """Bytes that only another broker holds are taken to be lost."""
    monkeypatch.setattr(BrokerSource, "require_settled", lambda source, offset: None)


def rebooted_spool_trusted(monkeypatch):
    real = SpoolFile.load

    def load(disk, name):
        file, header, index, mark = real(disk, name)
        return file, replace(header, boot=disk.boot), index, mark

    monkeypatch.setattr(SpoolFile, "load", load)


def damaged_spool_trusted(monkeypatch):
    real = recovery.recover

    def recover(log, names):
        spool = real(log, names)
        if spool is not None and log.disk.boot == "boot-0":
            spool.intact = spool.knows_end = True
        return spool

    monkeypatch.setattr(recovery, "recover", recover)


def no_sync(monkeypatch):
    monkeypatch.setattr(wal.Half, "append", lambda half, writes: None)


def checkpoint_without_sync(monkeypatch):
    """The log is emptied though the spool files that it speaks of were not synced."""

    def checkpoint(log, halves, *, shrink):
        for half in halves:
            half.clear(log.id, shrink=shrink)

    monkeypatch.setattr(wal.WriteAheadLog, "checkpoint", checkpoint)


def no_replay_after_a_failed_sync(monkeypatch):
    monkeypatch.setattr(GroupCommit, "_replay", lambda self, error: self._before_replay(error))


def spool_deleted_unstored(monkeypatch):
    """A spool that no span names is deleted without a look at the store."""
    monkeypatch.setattr(old_spools, "settle_spool", lambda *_: old_spools.Delete())


def stamps_ignored(monkeypatch):
    monkeypatch.setattr(TableRecord, "accepts", lambda record, stamp: True)


def cut_without_waiting(monkeypatch):
    """A primary gives its head for a cut while it still has appends to commit."""
    monkeypatch.setattr(HostedJournal, "settled_head", lambda journal, revision: journal.head())


def readers_not_told(monkeypatch):
    monkeypatch.setattr(ReadStream, "_knows_table", lambda stream: True)


def file_before_note(monkeypatch):
    """A table's record is put in the store once, and its changes are left to chance."""
    real = NotedTables.ensure

    async def ensure(tables, store, journal, work):
        if not tables._copies:
            await real(tables, store, journal, work)

    monkeypatch.setattr(NotedTables, "ensure", ensure)


def _alter_testimony(monkeypatch, alter):
    real = Takeover.testified
    monkeypatch.setattr(
        Takeover, "testified", lambda self, member, said: real(self, member, said and alter(said))
    )
