"""The primary's and the takeover's decisions, a step at a time."""

from newsreel.broker.replication.core.commit_state import CommitState
from newsreel.broker.replication.core.old_spools import Keep, is_named, settle_spool
from newsreel.broker.replication.core.replica import Replica
from newsreel.broker.replication.core.takeover import (
    AskToCopyTail,
    AskToFence,
    HandOver,
    NoWitness,
    RecordEpoch,
    Takeover,
    reset,
)
from newsreel.model.epoch import LOST, AppendSnapshot, EpochRecord, FilePlan, Gap, Span, TailCopy
from newsreel.model.errors import LimitExceededError, RegisterMismatchError, WrongOffsetError
from newsreel.model.fragment import Codec
from newsreel.model.registers import make_conditions
from newsreel.wire.errors import ForgottenError, OutOfOrderError
from newsreel.wire.messages import Append, Appended

PLAN = FilePlan(0.0, Codec.NONE, "")
RECORD = EpochRecord(number=1, id="old", members=("a", "b"))


class Epoch:
    """The primary `a` and its follower `b`, which hears only what the test delivers."""

    def __init__(self, start=0, append_state=None):
        self.a, self.b = (Replica(start, append_state or AppendSnapshot()) for _ in "ab")
        self.primary = CommitState("journal", self.a, "ab")
        self.unsent = []

    def append(self, sequence, data, *, writer=1, after=0, offset=None, check=None, sets=None):
        conditions = make_conditions(offset, check, sets)
        request = Append(sequence, "journal", writer, sequence, after, 0, data, conditions)
        self.unsent.append(self.primary.sequence([("client", request)], PLAN))
        return self._held("a", self.a)

    def deliver(self):
        """Send the follower what it lacks, with the watermark. Returns the answers now due."""
        for record in self.unsent:
            if self.b.accepts(record):
                self.b.apply(record)
        self.unsent.clear()
        self.b.learn(self.a.known)
        return self._held("a", self.a) + self._held("b", self.b)

    def _held(self, member, replica):
        answers = [one for _, _, one in self.primary.held(member, replica.index, replica.known)]
        return [(a.begin, a.end) if isinstance(a, Appended) else type(a) for a in answers]


def take_over(testimonies, members=("b", "c"), epoch="new"):
    """The takeover once all have testified, and its next effects."""
    takeover = Takeover(RECORD, epoch, members, proposer="b", sync=False)
    assert takeover.start() == [AskToFence("a", "old"), AskToFence("b", "old")]
    assert takeover.testified("a", testimonies.get("a")) == []
    return takeover, takeover.testified("b", testimonies.get("b"))


def successor(takeover, latest=RECORD):
    for member in takeover.members:
        takeover.handed(member)
    return takeover.successor(latest)


def test_an_append_is_answered_once_every_member_holds_it():
    epoch = Epoch()
    assert epoch.append(1, b"news") == []
    assert epoch.a.known == 0
    assert epoch.deliver() == [(0, 4)]
    assert epoch.a.known == 4


def test_nothing_is_settled_for_upload_until_every_member_knows_the_watermark():
    epoch = Epoch()
    epoch.append(1, b"news")
    epoch.deliver()
    assert (epoch.a.known, epoch.primary.settled) == (4, 0)
    epoch.deliver()
    assert epoch.primary.settled == 4


def test_a_repeat_gets_the_first_answer_and_no_sooner():
    epoch = Epoch()
    epoch.append(1, b"news")
    assert epoch.append(1, b"news") == []
    assert epoch.deliver() == [(0, 4), (0, 4)]
    assert epoch.a.end == 4


def test_an_append_cannot_overtake_the_one_before_it():
    epoch = Epoch()
    epoch.append(2, b"reel", after=1)
    epoch.append(1, b"news")
    epoch.append(2, b"reel", after=1)
    assert epoch.deliver() == [OutOfOrderError, (0, 4), (4, 8)]


def test_a_late_copy_of_a_refused_append_is_refused_though_its_condition_now_holds():
    epoch = Epoch()
    epoch.append(1, b"reel", offset=4)
    epoch.append(1, b"news", writer=2)
    epoch.append(1, b"reel", offset=4)
    assert epoch.deliver() == [WrongOffsetError, (0, 4), WrongOffsetError]


def test_registers_bind_the_next_append_at_once_but_show_only_when_committed():
    epoch = Epoch()
    epoch.append(1, b"news", sets={"owner": "one"})
    epoch.append(1, b"reel", writer=2, check={"owner": "two"})
    assert epoch.primary.registers == {}
    assert epoch.deliver() == [(0, 4), RegisterMismatchError]
    assert epoch.primary.registers == {"owner": "one"}


def test_one_fenced_member_ends_all_acknowledgement():
    epoch = Epoch()
    epoch.append(1, b"news")
    assert epoch.b.fence().end == 0
    assert epoch.deliver() == []
    assert epoch.primary.abandon() == [("client", 1)]


def test_a_tail_that_only_the_dead_primary_knew_to_be_committed_is_handed_over():
    old = Epoch()
    old.append(1, b"news")
    old.deliver()
    old.append(2, b"reel", after=1, sets={"owner": "one"})
    assert old.deliver() == [(4, 8)]

    takeover, effects = take_over({"b": old.b.fence()})
    handover = takeover.handover
    assert (handover.witness, handover.start, handover.end) == ("b", 4, 8)
    assert effects == [HandOver("b", handover), HandOver("c", handover)]
    assert takeover.handed("c") == takeover.handed("c") == []
    assert takeover.handed("b") == [RecordEpoch()]
    record = takeover.successor(RECORD)
    assert (record.number, record.members, record.start) == (2, ("b", "c"), 4)
    assert record.unstored == (Span("old", ("a", "b"), 0, 4),)

    new = Epoch(handover.end, handover.append_state)
    new.append(2, b"reel", after=1)
    assert new.deliver() == [(4, 8)]
    assert (new.a.end, new.primary.registers) == (8, {"owner": "one"})


def test_half_of_a_large_append_is_not_handed_over():
    old = Epoch()
    old.unsent.append(old.primary.part(b"ne", PLAN))
    old.deliver()
    assert old.b.written == 2
    takeover, _ = take_over({"b": old.b.fence()})
    assert takeover.handover.end == 0


def test_the_tail_of_a_witness_that_leaves_goes_through_the_proposer():
    old = Epoch()
    old.append(1, b"news")
    takeover, [first] = take_over({"a": old.a.fence(), "b": old.b.fence()})
    assert (first.member, first.handover.witness, first.handover.parent) == ("b", "a", "old")
    [second] = takeover.handed("b")
    assert (second.member, second.handover.witness, second.handover.parent) == ("c", "b", "new")
    assert takeover.handed("c") == [RecordEpoch()]


def test_the_fullest_witness_is_believed():
    old = Epoch()
    old.append(1, b"news")
    takeover, _ = take_over({"a": old.a.fence(), "b": old.b.fence()})
    assert (takeover.handover.witness, takeover.handover.end) == ("a", 4)


def test_of_two_racing_takeovers_only_the_first_is_recorded():
    said = {"b": Epoch().b.fence()}
    first, second = (take_over(said, epoch=name)[0] for name in ("first", "second"))
    winner = successor(first)
    assert winner.id == "first"
    assert successor(second, winner) is None


def test_an_epoch_with_no_tail_closes_at_once():
    old = Epoch()
    old.append(1, b"news", sets={"owner": "one"})
    old.deliver()
    old.deliver()
    takeover, effects = take_over({"b": old.b.fence()}, members=())
    assert effects == [RecordEpoch()]
    record = takeover.successor(RECORD)
    assert (record.members, record.start, record.append_state.registers) == (
        (),
        4,
        {"owner": "one"},
    )


def test_an_epoch_closes_with_a_tail_only_once_the_store_has_a_copy():
    old = Epoch()
    old.append(1, b"news", sets={"owner": "one"})
    old.deliver()
    takeover, effects = take_over({"b": old.b.fence()}, members=())
    assert effects == [AskToCopyTail(Span("old", ("b",), 0, 4))]
    assert takeover.copied(copy := TailCopy("sha1", PLAN)) == [RecordEpoch()]
    record = takeover.successor(RECORD)
    assert (record.members, record.start, record.append_state.registers) == (
        (),
        4,
        {"owner": "one"},
    )
    assert record.unstored == (Span("old", ("b",), 0, 4, copy),)


def test_a_copy_of_a_tail_is_still_needed_if_the_winner_had_another_witness():
    copy = TailCopy("sha1", PLAN)
    record = EpochRecord(number=2, id="new", start=4, unstored=(Span("old", ("a",), 0, 4, copy),))
    assert is_named(record, Span("old", ("b",), 0, 4, copy))
    assert not is_named(record, Span("old", ("b",), 0, 8, copy))


def test_a_member_keeps_its_part_of_a_span_that_it_has_left_to_others():
    record = EpochRecord(number=2, id="new", start=8, unstored=(Span("old", ("a",), 0, 8),))
    assert settle_spool(record, "old", [(0, 4)], 0, lambda begin, end: [(begin, end)]) == Keep()


def test_with_no_witness_only_a_reset_goes_on_and_it_forgets_every_writer():
    assert take_over({})[1] == [NoWitness()]
    record = reset(RECORD, "reset", highest_seen=100)
    assert record.start >= 1 << 40
    assert record.gaps == (Gap(0, record.start, LOST, "old"),)
    epoch = Epoch(record.start, record.append_state)
    epoch.append(1, b"perhaps a repeat")
    assert epoch.deliver() == [ForgottenError]


def test_a_late_copy_of_an_append_refused_for_its_registers_is_refused_though_they_now_fit():
    def many(prefix, value="v" * 1000):
        return {f"{prefix}{number}": value for number in range(10)}

    epoch = Epoch()
    epoch.append(1, b"a", writer=2, sets=many("a"))
    epoch.append(1, b"b", sets=many("b"))
    epoch.append(2, b"c", writer=2, sets=many("a", None))
    epoch.append(1, b"b", sets=many("b"))
    assert epoch.deliver() == [(0, 1), LimitExceededError, (1, 2), LimitExceededError]
