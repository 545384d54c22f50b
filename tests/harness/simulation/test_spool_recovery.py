"""What a spool reads back as after damage, a crash or a power cut."""

import contextlib
import copy
import random

import pytest

from newsreel.broker.replication.core import records
from newsreel.broker.replication.core.commit_state import CommitState
from newsreel.broker.replication.core.replica import Replica
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.spool.recovery import recover_all
from newsreel.broker.spool.wal import NAMES, WriteAheadLog
from newsreel.model.epoch import AppendSnapshot, FilePlan, Handover
from newsreel.model.fragment import Codec
from newsreel.model.gaps import subtract
from newsreel.wire.messages import Append
from tests.harness.simulation.disk import MemoryDisk

PLAN = FilePlan(0.0, Codec.NONE, "")
START = 1000


def new_log(disk):
    log = WriteAheadLog(disk)
    log.recover()
    return log


def acknowledge(spool, log):
    if spool.is_logged:
        point = spool.begin_sync()
        log.active.append(log.take()[1])
        spool.acknowledge(point)
    else:
        spool.acknowledge(spool.point())


class Written:
    """A follower's disk after some appends and rolls, the last few of them not acknowledged."""

    def __init__(self, seed, sync):
        self.random = random.Random(seed)
        self.disk = MemoryDisk(self.random)
        self.content = b""
        self.boundaries = {START}
        self.acked_end = self.watermark = START
        handover = Handover("epoch", 1, "", sync, START, START, AppendSnapshot(), "")
        self.log = new_log(self.disk)
        self.spool = Spool.create(self.log, "journal", handover)
        self._primary = CommitState("journal", Replica(START, AppendSnapshot()), ["primary"])
        acknowledged = self.random.randint(2, 6)
        for sequence in range(1, acknowledged + self.random.randint(1, 3)):
            self._append(sequence)
            if sequence == acknowledged or (sequence < acknowledged and self.random.random() < 0.6):
                self._acknowledge()

    def recover(self, disk):
        """Whether the spool is trusted. Fails if it gives wrong bytes, or is trusted wrongly."""
        spools = recover_all(WriteAheadLog(disk))
        for spool in spools:
            for file in spool.files:
                assert {file.begin, file.end} <= self.boundaries
                if file.begin < file.end:
                    expected = self.content[file.begin - START : file.end - START]
                    assert file.read(file.begin, file.end) == expected
        if not spools or spools[0].testify() is None:
            return False
        [spool] = spools
        assert spool.replica.end >= self.acked_end
        first = spool.files[0].begin
        # It may lack only whole files that it knew to be committed, as it does once they are
        # stored. A takeover does not rest on those.
        tail = (spool.replica.known, spool.replica.end)
        assert tail[0] == tail[1] or not subtract([tail], spool.ranges)
        assert first <= spool.replica.known <= self.watermark
        return True

    def checkpoint(self):
        """The spool's files are then the only copy."""
        self.log.checkpoint((self.log.active, self.log.spare), shrink=True)
        return self

    def copy_of_disk(self):
        disk = MemoryDisk(self.random)
        disk.files = copy.deepcopy(self.disk.files)
        return disk

    def finish_fragment(self):
        self._acknowledge()
        self.watermark = self.acked_end
        self._follow(self._primary.roll())
        self._acknowledge()

    def _append(self, sequence):
        if self.spool.replica.plan and self.random.random() < 0.4:
            self._follow(self._primary.roll())
        pieces = [self.random.randbytes(self.random.randint(1, 9)) for _ in range(2)]
        if self.random.random() < 0.3:
            self.content += pieces[0]
            self._follow(self._primary.part(pieces[0], PLAN))
        self.content += pieces[1]
        request = Append(0, "journal", 1, sequence, 0, 0, pieces[1])
        self._follow(self._primary.sequence([(None, request)], PLAN))
        self.boundaries.add(self.spool.replica.end)

    def _follow(self, record):
        if self.random.random() < 0.3:
            self.watermark = self.acked_end
        assert self.spool.follow(records.encode(record), self.watermark)

    def _acknowledge(self):
        acknowledge(self.spool, self.log)
        self.acked_end = self.spool.replica.end


@pytest.mark.parametrize("damage", ["flip", "truncate"])
@pytest.mark.parametrize("seed", range(6))
def test_damage_at_any_byte_gives_no_wrong_bytes_and_no_false_witness(seed, damage, caplog):
    caplog.set_level("ERROR")
    written = Written(seed, sync=seed % 2 == 0).checkpoint()
    assert written.recover(written.copy_of_disk())
    verdicts = set()
    for name in written.disk.names():
        for position in range(len(written.disk.files[name].data)):
            disk = written.copy_of_disk()
            if damage == "flip":
                disk.flip(name, position, 1 << written.random.randrange(8))
            else:
                disk.truncate(name, position)
            verdicts.add(written.recover(disk))
    assert False in verdicts


def test_a_spool_that_lost_a_whole_file_claims_no_more_than_it_knew():
    for seed in range(300):
        written = Written(seed, sync=seed % 2 == 0).checkpoint()
        written.disk.remove(written.random.choice(written.disk.names()))
        written.recover(written.disk)


def test_a_damaged_tail_is_not_cut_between_the_pieces_that_it_was_handed_over_in():
    disk = MemoryDisk(random.Random(0))
    log = new_log(disk)
    spool = Spool.create(
        log, "journal", Handover("epoch", 2, "", False, 0, 8, AppendSnapshot(), "a")
    )
    for piece in (b"news", b"reel"):
        spool.take_tail(piece, PLAN, 8)
    acknowledge(spool, log)
    disk.truncate(spool.files[0].name, spool.files[0].size - 1)
    assert [one.ranges for one in recover_all(WriteAheadLog(disk))] == [[(0, 0)]]


def test_a_synced_spool_testifies_though_a_power_cut_undid_only_the_earlier_of_two_deletions():
    tried = 0
    for seed in range(300):
        written = Written(seed, sync=True).checkpoint()
        files = written.spool.files
        if len(files) > 2 and files[1].finished and files[1].end <= written.spool.acked_known:
            written.disk.remove(files[1].name)
            assert written.recover(written.disk), seed
            tried += 1
    assert tried


def test_a_synced_spool_testifies_after_any_power_cut():
    for seed in range(300):
        written = Written(seed, sync=True)
        written.disk.lose_power()
        assert written.recover(written.disk), seed


def test_a_synced_spool_testifies_after_a_second_power_cut_during_recovery():
    for seed in range(300):
        written = Written(seed, sync=True)
        written.disk.lose_power()
        steps = iter(range(written.random.randrange(30)))
        written.disk.before_change = lambda interrupted=None, steps=steps: next(steps)
        with contextlib.suppress(StopIteration):
            new_log(written.disk)
        written.disk.before_change = lambda interrupted=None: None
        written.disk.lose_power()
        assert written.recover(written.disk), seed


def test_the_log_mends_a_synced_spool():
    for seed in range(100):
        written = Written(seed, sync=True)
        for name in written.disk.names():
            written.disk.truncate(name, written.random.randrange(100))
        assert written.recover(written.disk), seed


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_a_spool_does_not_testify_after_a_power_cut_if_the_log_is_damaged(damage, caplog):
    caplog.set_level("ERROR")
    for seed in range(200):
        written = Written(seed, sync=True)
        # Damage to the very last frame cannot be told from a write that the power cut tore.
        before_last = written.log.active.end
        written.log.active.append([])
        if damage == "remove":
            written.disk.remove(written.random.choice(NAMES))
            written.disk.sync(())
        elif damage == "flip":
            written.disk.flip(NAMES[0], written.random.randrange(before_last), 4)
        else:
            written.disk.truncate(NAMES[0], written.random.randrange(before_last))
        assert written.recover(written.copy_of_disk()), "with no reboot, the log is not needed"
        written.disk.lose_power()
        for _ in ("at the next start", "and at the one after"):
            assert not written.recover(written.disk), seed


def test_a_damaged_log_does_not_mend_a_spool_into_a_shorter_one(caplog):
    caplog.set_level("ERROR")
    verdicts = set()
    for seed in range(300):
        written = Written(seed, sync=True)
        before_last = written.log.active.end
        written.log.active.append([])
        written.disk.truncate(NAMES[0], written.random.randrange(before_last))
        written.disk.truncate(written.disk.names()[-1], written.random.randrange(200))
        verdicts.add(written.recover(written.disk))
    assert False in verdicts


def test_a_damaged_log_brings_back_no_spool_that_its_own_process_removed(caplog):
    written = Written(0, sync=True)
    written.spool.delete()
    written.disk.open(written.log.spare.name).write(0, b"damage")
    written.log.recover()
    assert "damaged" in caplog.text
    assert [name for name in written.disk.names() if name.endswith(".spool")] == []


def test_an_unsynced_spool_testifies_after_a_power_cut_only_between_fragments():
    for seed in range(300):
        written = Written(seed, sync=False)
        written.disk.lose_power()
        assert not written.recover(written.disk), seed

        written = Written(seed, sync=False)
        written.finish_fragment()
        written.disk.lose_power()
        assert written.recover(written.disk), seed


def test_a_sealed_spool_testifies_after_a_power_cut_even_without_sync():
    for seed in range(100):
        written = Written(seed, sync=False)
        written.disk.sync(written.disk.names())
        written.disk.sync([written.spool.seal()])
        written.disk.lose_power()
        assert written.recover(written.disk), seed
