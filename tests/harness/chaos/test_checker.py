"""The checker passes a true history, and names what is wrong with each doctored one."""

import gzip
import hashlib
import itertools
import random

import pytest

from newsreel.records.marks import Mark
from tests.harness.chaos.checker import check_journal, check_leftovers, check_survival
from tests.harness.chaos.history import Append, HeadAnswer, History, Outcome, Reading


class Case:
    """What clients were told, and the appends in each file. Doctors change either."""

    def __init__(self, store):
        self.store = store
        self.first = Append("ann", 0, 10, 0, set_registers={"turn": "ann"})
        self.second = Append("ann", 1, 10, 0)
        self.doubtful = Append("bob", 0, 10, 0)
        self.checked = Append(
            "bob", 1, 10, 0, check_registers={"turn": "ann"}, set_registers={"turn": "bob"}
        )
        self.last = Append("ann", 2, 10, 0)
        self.files = [[self.first, self.second], [self.doubtful, self.checked], [self.last]]
        landed = list(itertools.chain(*self.files))
        self.ends = list(itertools.accumulate(len(one.content) for one in landed))
        for append, span in zip(landed, itertools.pairwise([0, *self.ends]), strict=True):
            if append is not self.doubtful:
                append.outcome, append.span = Outcome.ACKNOWLEDGED, span
        self.last.offset = self.last.floor = self.ends[3]
        refused = {"outcome": Outcome.REFUSED}
        self.late = Append("cat", 0, 10, self.ends[0], offset=0, found_head=self.ends[1], **refused)
        self.fenced = Append(
            "cat", 1, 10, 0, None, {"turn": "ann"}, found_registers={"turn": "bob"}, **refused
        )
        never_landed = Append("cat", 2, 10, 0)
        self.history = History("a/b", appends=[*landed, self.late, self.fenced, never_landed])
        self.history.heads.append(HeadAnswer(self.ends[0], self.ends[1], {"turn": "ann"}))
        self.content = b"".join(one.content for one in landed)

    def read(self, *chunks):
        reading = self.history.readings["reader"] = Reading()
        for offset, data in chunks:
            reading.add(offset, data)

    def write(self, begin, data, extension="raw"):
        name = f"{begin:016x}-{begin + len(data):016x}-{hashlib.sha1(data).hexdigest()}"
        path = self.store / self.history.journal / f"{name}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if extension == "gz" else data)
        return path

    def write_files(self):
        begin, paths = 0, []
        for appends, extension in zip(self.files, itertools.cycle(("raw", "gz"))):
            data = b"".join(one.content for one in appends)
            paths.append(self.write(begin, data, extension))
            begin += len(data)
        return paths

    def broken_rules(self):
        return {violation.rule for violation in check_journal(self.history, self.store)}


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def _head(case, floor, offset, turn):
    case.history.heads.append(HeadAnswer(floor, offset, {"turn": turn}))


def _swap_with_their_acknowledgements(case):
    case.files[0].reverse()
    case.first.span, case.second.span = case.second.span, case.first.span


def _duplicate_in_doubt(case):
    case.files.append([case.doubtful])


def _times(case, *micros):
    for offset, time in enumerate(micros):
        case.history.numbering.saw_mark(Mark(offset // 2, 0, 0, time, 0, [], offset // 2))


HISTORY_DOCTORS = {
    "a record is counted twice": (
        "wrong number",
        lambda c: c.history.numbering.marks.update({(0, 0), (c.ends[-1], c.content.count(10) + 1)}),
    ),
    "two replicas disagree on a time": ("two times", lambda c: _times(c, 5, 6)),
    "a later byte is older": ("time goes back", lambda c: _times(c, 5, 5, 4)),
    "the last file is missing": ("lost", lambda c: c.files.pop()),
    "an acknowledged append is there twice": ("duplicated", lambda c: c.files.append([c.last])),
    "an append in doubt is there twice": ("duplicated", _duplicate_in_doubt),
    "a writer's appends are swapped": ("reordered", _swap_with_their_acknowledgements),
    "an append precedes an earlier commit": (
        "reordered",
        lambda c: setattr(c.doubtful, "floor", c.ends[2]),
    ),
    "an acknowledgement has other offsets": ("moved", lambda c: setattr(c.last, "span", (0, 20))),
    "a refused append is there": (
        "refused but present",
        lambda c: setattr(c.doubtful, "outcome", Outcome.REFUSED),
    ),
    "nobody submitted an append": (
        "foreign bytes",
        lambda c: c.files.append([Append("eve", 0, 5, 0)]),
    ),
    "an offset was not checked": ("condition ignored", lambda c: setattr(c.last, "offset", 0)),
    "registers were not checked": (
        "condition ignored",
        lambda c: setattr(c.last, "check_registers", {"turn": "ann"}),
    ),
    "the right offset was refused": (
        "wrongly refused",
        lambda c: setattr(c.late, "offset", c.ends[1]),
    ),
    "a refusal saw an old head": ("wrongly refused", lambda c: setattr(c.late, "floor", c.ends[2])),
    "a refusal saw no true head": (
        "wrongly refused",
        lambda c: setattr(c.late, "found_head", c.ends[1] + 1),
    ),
    "the right registers were refused": (
        "wrongly refused",
        lambda c: setattr(c.fenced, "check_registers", {"turn": "bob"}),
    ),
    "a refusal saw uncommitted registers": (
        "wrongly refused",
        lambda c: setattr(c.fenced, "found_registers", {"turn": "eve"}),
    ),
    "the head went back": ("stale head", lambda c: _head(c, c.ends[1], c.ends[0], "ann")),
    "the head is inside an append": ("false head", lambda c: _head(c, 0, 3, "ann")),
    "the head is past the end": ("false head", lambda c: _head(c, 0, c.ends[-1] + 20, "bob")),
    "registers were rolled back": ("false head", lambda c: _head(c, 0, c.ends[-1], "ann")),
    "a reader saw other bytes": ("two contents", lambda c: c.read((0, c.content[:-1] + b"?"))),
    "a reader saw bytes that were dropped": (
        "two contents",
        lambda c: c.read((0, c.content + b"more")),
    ),
    "a reader skipped": ("broken read", lambda c: c.read((0, c.content[:5]), (9, c.content[9:]))),
    "a reader repeated": ("broken read", lambda c: c.read((0, c.content[:9]), (5, c.content[5:]))),
    "a reader stopped short": ("broken read", lambda c: c.read((0, c.content[:-1]))),
    "brokers list a gap": ("gap", lambda c: c.history.gaps.append((c.ends[-1], 1 << 40))),
}


def _split_last_file(case, paths):
    data = paths[2].read_bytes()
    paths[2].unlink()
    case.write(case.ends[3], data[:4])
    case.write(case.ends[3] + 4, data[4:])


def _tear_last_append(case, paths):
    paths[2].unlink()
    case.write(case.ends[3], case.last.content[:-1])


FILE_DOCTORS = {
    "a file in the middle is missing": ({"hole", "lost"}, lambda c, paths: paths[1].unlink()),
    "a range is stored twice": ({"overlap"}, lambda c, _: c.write(0, c.first.content)),
    "a file has a twin in another codec": (
        {"overlap"},
        lambda c, paths: c.write(0, paths[0].read_bytes(), "gz"),
    ),
    "overlapping files differ": (
        {"overlap", "two contents"},
        lambda c, _: c.write(c.ends[0], c.last.content),
    ),
    "a file's bytes changed": (
        {"misnamed file"},
        lambda c, paths: paths[2].write_bytes(c.second.content),
    ),
    "a compressed file is cut short": (
        {"misnamed file", "lost"},
        lambda c, paths: paths[1].write_bytes(paths[1].read_bytes()[:-9]),
    ),
    "a stray file lies among them": (
        {"misnamed file"},
        lambda c, paths: paths[0].with_name("upload.partial").touch(),
    ),
    "a file is far beyond the rest": ({"hole"}, lambda c, _: c.write(1 << 41, b"x")),
    "an append spans two files": ({"split append"}, _split_last_file),
    "half an append is stored": ({"foreign bytes", "lost"}, _tear_last_append),
}


def test_a_true_history_passes(case):
    case.read((0, case.content[:7]), (7, case.content[7:]))
    case.write_files()
    assert check_journal(case.history, case.store) == []


@pytest.mark.parametrize(("rule", "doctor"), HISTORY_DOCTORS.values(), ids=list(HISTORY_DOCTORS))
def test_a_doctored_history_fails(case, rule, doctor):
    doctor(case)
    case.write_files()
    assert rule in case.broken_rules()


@pytest.mark.parametrize(("rules", "doctor"), FILE_DOCTORS.values(), ids=list(FILE_DOCTORS))
def test_a_doctored_store_fails(case, rules, doctor):
    doctor(case, case.write_files())
    assert rules <= case.broken_rules()


def test_an_empty_store_has_lost_everything(case):
    violations = check_journal(case.history, case.store)
    assert sum(violation.rule == "lost" for violation in violations) == 4


def test_a_stuck_run_has_lost_what_neither_the_store_nor_a_disk_has(case, tmp_path_factory):
    case.files.pop()
    case.write_files()
    disk = tmp_path_factory.mktemp("disk")
    (spool := disk / "any name").write_bytes(b"\0framing" + case.last.content + bytes(99))
    assert check_survival([case.history], [case.store, disk]) == []
    spool.write_bytes(bytes(spool.stat().st_size))
    [lost] = check_survival([case.history], [case.store, disk])
    assert str(lost).startswith("lost: a/b: append 2 of ann (acknowledged)")


def test_any_changed_byte_is_noticed_even_in_a_file_named_for_it(case):
    for at in range(len(case.content)):
        data = bytearray(case.content)
        data[at] ^= 1
        path = case.write(0, bytes(data))
        assert "foreign bytes" in case.broken_rules(), at
        path.unlink()


@pytest.mark.parametrize("seed", range(5))
def test_a_long_reading_is_compared_in_full_however_it_was_chunked(case, seed):
    rng = random.Random(seed)
    large = Append("dan", 0, 400_000, 0)
    case.history.appends.append(large)
    case.files.append([large])
    case.write_files()
    seen = bytearray(case.content + large.content)
    edges = [0, *sorted(rng.sample(range(1, len(seen)), 50)), len(seen)]
    for expected in (set(), {"two contents"}):
        case.read(*((begin, seen[begin:end]) for begin, end in itertools.pairwise(edges)))
        assert case.broken_rules() == expected
        seen[rng.randrange(len(seen))] ^= 1


def test_tracebacks_and_leftover_spools_are_found(tmp_path):
    log, spools = tmp_path / "broker.log", tmp_path / "spool"
    log.write_text("WARNING the lease expired\n")
    spools.mkdir()
    (spools / "0.wal").write_bytes(b"a header")
    assert check_leftovers([log], [tmp_path]) == []
    log.write_text("ERROR Unexpected error\nTraceback (most recent call last):\n")
    (spools / "epoch-0.spool").touch()
    assert [one.rule for one in check_leftovers([log], [tmp_path])] == ["traceback", "spool left"]
    (spools / "epoch-0.spool").unlink()
    (spools / "0.wal").write_bytes(b"a header" + Append("ann", 0, 10, 0).content)
    assert [one.rule for one in check_leftovers([], [tmp_path])] == ["spool left"]
