"""What a client sees of both systems alike. This package's command runs it on Gazette too."""

import hashlib
import itertools
import os
import random
import struct
import time

import grpc
import pytest

from newsreel.gateway.gazette.messages import enum_name, protocol
from newsreel.testing import wait_until
from tests.gateway.gazette.stubs import JournalStub, labels, named, status

Frame = protocol.AppendRequest


@pytest.fixture(scope="module")
def stub(request):
    url = os.environ.get("CONTRACT_BROKER") or request.getfixturevalue("newsreel_broker").url
    with JournalStub(url) as stub:
        yield stub


@pytest.fixture
def spec(name, tmp_path):
    fragment = {
        "length": 1 << 20,
        "compression_codec": "SNAPPY",
        "stores": [f"file://{tmp_path}/"],
        "refresh_interval": {"seconds": 1},
        "flush_interval": {"seconds": 3600},
        "retention": {"seconds": 86400},
        "path_postfix_template": "at={{ .Spool.Begin }}",
    }
    return protocol.JournalSpec(
        name=name, replication=1, labels=labels(kind="x"), fragment=fragment
    )


@pytest.fixture
def journal(stub, spec):
    assert status(stub.upsert(spec)) == "OK"
    wait_until(lambda: status(stub.append(spec.name)) == "OK")
    return spec.name


def stored(stub, journal, *contents):
    """Make a file of each content, and return the fragments."""
    for content in contents:
        end = stub.append(journal, content).commit.end
        assert status(stub.append(journal, suspend="SUSPEND_NOW")) == "SUSPENDED"

        def is_stored(end=end):
            listed = stub.ListFragments(journal=journal).fragments
            return any(one.spec.end == end and one.spec.backing_store for one in listed)

        wait_until(is_stored)
    return [one.spec for one in stub.ListFragments(journal=journal).fragments]


def digest(fragment):
    return struct.pack(">QQI", fragment.sum.part1, fragment.sum.part2, fragment.sum.part3)


def failure(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code().name


def check_header(header, members):
    etcd, route = header.etcd, header.route
    assert min(etcd.cluster_id, etcd.member_id, etcd.raft_term, etcd.revision) > 0
    assert len(header.process_id.suffix) >= 4
    assert (len(route.members), len(route.endpoints)) == (members, members)
    assert route.primary == members - 1


def test_a_spec_is_listed_as_it_was_applied(stub, spec):
    applied = stub.upsert(spec)
    check_header(applied.header, 0)
    listed = stub.listed(spec.name)
    assert listed.spec == spec
    assert 0 < listed.create_revision == listed.mod_revision <= applied.header.etcd.revision
    spec.max_append_rate = 1 << 30
    assert status(stub.upsert(spec, listed.mod_revision)) == "OK"
    again = stub.listed(spec.name)
    assert (again.spec, again.create_revision) == (spec, listed.create_revision)
    assert again.mod_revision > listed.mod_revision


def test_apply_checks_every_revision_and_changes_all_or_none(stub, spec, journal):
    revision = stub.listed(journal).mod_revision
    other = protocol.JournalSpec()
    other.CopyFrom(spec)
    other.name += "-other"
    for stale in ({"upsert": spec}, {"delete": journal, "expect_mod_revision": revision + 1}):
        assert status(stub.Apply(changes=[{"upsert": other}, stale])) == "ETCD_TRANSACTION_FAILED"
    assert stub.listed(other.name) is None
    delete = {"delete": journal, "expect_mod_revision": revision}
    assert status(stub.Apply(changes=[delete])) == "OK"
    assert status(stub.Apply(changes=[delete])) == "ETCD_TRANSACTION_FAILED"
    assert status(stub.Apply(changes=[delete | {"expect_mod_revision": -1}])) == "OK"
    assert status(stub.upsert(spec, -1)) == "OK"


def test_a_listing_comes_in_order_in_frames_of_25(stub, spec):
    names = [f"{spec.name}/{number:03}" for number in range(60)]
    changes = [protocol.ApplyRequest.Change(upsert=spec) for _ in names]
    for change, name in zip(changes, reversed(names), strict=True):
        change.upsert.name = name
    assert status(stub.Apply(changes=changes)) == "OK"
    selector = {"include": labels(prefix=f"{spec.name}/"), "exclude": labels(name=names[0])}
    frames = list(stub.List(selector=selector))
    assert [(len(one.journals), one.HasField("header")) for one in frames[:1]] == [(25, True)]
    assert [len(one.journals) for one in frames[1:]] == [25, 9]
    assert [one.spec.name for frame in frames for one in frame.journals] == names[1:]


def test_a_watch_sends_a_snapshot_for_each_matching_change(stub, spec):
    def snapshot(watch):
        first, closing = next(watch), next(watch)
        assert (len(closing.journals), closing.header.etcd.revision) == (0, 0)
        return first.header, [one.spec.max_append_rate for one in first.journals]

    name = spec.name
    watch = stub.List(selector=named(name), watch=True)
    seen = [snapshot(watch)]
    for spec.name, spec.max_append_rate in [(name, 7), (name + "-other", 8), (name, 9)]:
        stub.upsert(spec, -1)
        seen += [snapshot(watch)] if spec.name == name else []
    watch.cancel()
    resumed = stub.List(selector=named(name), watch=True, watch_resume=seen[-1][0])
    stub.Apply(changes=[{"delete": name, "expect_mod_revision": -1}])
    seen.append(snapshot(resumed))
    if seen[-1][1]:  # Any later revision may bring a first snapshot.
        seen.pop()
        seen.append(snapshot(resumed))
    resumed.cancel()
    assert [rates for _, rates in seen] == [[], [7], [9], []]
    assert all(a.etcd.revision < b.etcd.revision for (a, _), (b, _) in itertools.pairwise(seen))


def test_an_append_describes_itself(stub, journal):
    stub.append(journal, b"abc")
    answer = stub.append(f"{journal};note", b"de", b"f")
    check_header(answer.header, 1)
    commit = answer.commit
    assert (status(answer), commit.begin, commit.end, answer.total_chunks) == ("OK", 3, 6, 3)
    assert digest(commit) == hashlib.sha1(b"def").digest()
    assert (commit.journal, enum_name(commit, "compression_codec")) == (journal, "SNAPPY")
    assert answer.HasField("registers")
    barrier = stub.append(journal).commit
    assert (barrier.begin, barrier.end, digest(barrier)) == (6, 6, hashlib.sha1().digest())


def test_conditions_and_registers(stub, journal):
    def append(**options):
        answer = stub.append(journal, b"x", **options)
        return status(answer), {one.name: one.value for one in answer.registers.labels}

    mine, theirs = ({"include": labels(owner=owner)} for owner in ("ada", "bob"))
    both = {"owner": "ada", "term": "1"}
    assert append(check_registers=theirs, union_registers=labels(**both)) == ("OK", both)
    assert append(check_registers=theirs) == ("REGISTER_MISMATCH", both)
    assert append(offset=2)[0] == "WRONG_APPEND_OFFSET"
    assert append(offset=1, check_registers=mine) == ("OK", both)
    assert append(subtract_registers=labels(owner="bob", term="1")) == ("OK", {"owner": "ada"})
    swap = {"subtract_registers": labels(owner="ada"), "union_registers": labels(owner="bob")}
    assert append(**swap) == ("OK", {"owner": "bob"})
    assert append() == ("OK", {"owner": "bob"})
    assert stub.content(journal) == b"x" * 5


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ({}, [b"x"]),
        ({}, [b"x", b"", b"y"]),
        ({"content": b"x"}, [b""]),
        ({"offset": -1}, [b"x", b""]),
        ({"suspend": 9}, [b"x", b""]),
        ({"union_registers": labels(owner="ada")}, [b""]),
    ],
)
def test_a_malformed_append_leaves_nothing(stub, journal, first, rest):
    frames = [Frame(journal=journal, **first), *(Frame(content=one) for one in rest)]
    assert failure(lambda: stub.Append(iter(frames))) == "UNKNOWN"
    assert stub.append(journal).commit.end == 0


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("Read", {"journal": "a"}),
        ("Read", {"journal": "a/b/c", "offset": -2}),
        ("Read", {"journal": "a/b/c", "offset": 5, "end_offset": 4}),
        ("List", {"selector": {"include": labels(kind="a,b")}}),
        ("ListFragments", {"journal": "a/b/c", "page_limit": 10001}),
        ("ListFragments", {"journal": "a/b/c", "signatureTTL": {}}),
        ("ListFragments", {"journal": "a/b/c", "begin_mod_time": 2, "end_mod_time": 1}),
        ("Apply", {"changes": [{}]}),
        ("Apply", {"changes": [{"delete": "a/b/c"}]}),
        ("Apply", {"changes": [{"upsert": {"name": "a/b/c", "replication": 6}}]}),
        ("FragmentStoreHealth", {"fragment_store": "/tmp"}),
    ],
)
def test_a_malformed_request_fails_its_call(stub, method, fields):
    def call():
        answer = getattr(stub, method)(**fields)
        return list(answer) if method in ("Read", "List") else answer

    assert failure(call) == "UNKNOWN"


def test_a_message_has_a_limit(stub, journal):
    assert failure(lambda: stub.append(journal, bytes((4 << 20) + 1))) == "RESOURCE_EXHAUSTED"
    assert stub.append(journal).commit.end == 0


def test_a_missing_journal_is_a_status(stub, name):
    answers = [stub.append(name, b"x"), *stub.Read(journal=name), stub.ListFragments(journal=name)]
    assert [status(answer) for answer in answers] == ["JOURNAL_NOT_FOUND"] * 3
    for answer in answers:
        check_header(answer.header, 0)


def test_flags_forbid(stub, spec, journal):
    spec.flags = 1
    stub.upsert(spec, -1)
    assert [status(stub.append(journal, *one)) for one in ([b"x"], [])] == ["NOT_ALLOWED", "OK"]
    spec.flags = 2
    stub.upsert(spec, -1)
    answers = [*stub.Read(journal=journal), stub.ListFragments(journal=journal)]
    assert [status(answer) for answer in answers] == ["NOT_ALLOWED"] * 2


def test_too_few_brokers_is_a_status(stub, spec):
    spec.replication = 2
    stub.upsert(spec)
    wait_until(lambda: status(stub.append(spec.name, b"x")) == "INSUFFICIENT_JOURNAL_BROKERS")


def test_any_range_reads_in_announced_fragments(stub, journal):
    generator = random.Random(8)
    parts = [generator.randbytes(size) for size in (100_000, 1, 70_000, 2 << 20)]
    stored(stub, journal, *parts[:3])
    stub.append(journal, parts[3])
    whole, edges = b"".join(parts), list(itertools.accumulate(map(len, parts)))
    offsets = [0, *edges[:3], *(generator.randrange(200_000) for _ in range(4))]
    for begin, end in [(0, 0), *(sorted(generator.sample(offsets, 2)) for _ in range(12))]:
        frames = list(stub.Read(journal=journal, offset=begin, end_offset=end))
        assert [one.HasField("header") for one in frames] == [True] + [False] * (len(frames) - 1)
        if not end:
            last = frames.pop()
            assert status(last) == "OFFSET_NOT_YET_AVAILABLE"
            assert last.offset == last.write_head == len(whole)
        at = announced = begin
        for frame in frames:
            assert (status(frame), frame.offset) == ("OK", at)
            if frame.HasField("fragment"):
                assert frame.fragment.begin <= at == announced < frame.fragment.end
                announced = frame.fragment.end
                assert announced in edges
                assert announced <= frame.write_head
            else:
                assert 0 < len(frame.content) <= min(32736, announced - at)
                assert frame.content == whole[at : at + len(frame.content)]
                at += len(frame.content)
        assert at == (end or len(whole))


def test_the_head_and_metadata_take_one_frame(stub, journal):
    stub.append(journal, b"abc")
    [head] = stub.Read(journal=journal, offset=-1)
    assert (status(head), head.offset, head.write_head) == ("OFFSET_NOT_YET_AVAILABLE", 3, 3)
    [beyond] = stub.Read(journal=journal, offset=9)
    assert (status(beyond), beyond.offset, beyond.write_head) == ("OFFSET_NOT_YET_AVAILABLE", 9, 3)
    [frame] = stub.Read(journal=journal, offset=1, metadata_only=True)
    assert (frame.offset, frame.fragment.begin, frame.fragment.end) == (1, 0, 3)


def test_a_blocking_read_announces_whole_appends(stub, journal):
    stub.append(journal, b"old")
    read = stub.Read(journal=journal, block=True)
    assert [next(read).content for _ in range(2)] == [b"", b"old"]
    for content in (b"new", bytes(3 << 20)):
        end = stub.append(journal, content).commit.end
        assert next(read).fragment.end == end
        got = bytearray()
        while len(got) < len(content):
            got += next(read).content
        assert got == content
    read.cancel()


def test_one_connection_carries_many_reads(stub, journal):
    stub.append(journal, b"x")
    reads = [stub.Read(journal=journal, block=True) for _ in range(150)]
    assert all(next(read).write_head == 1 for read in reads)
    for read in reads:
        read.cancel()


def test_fragments_by_page_and_time(stub, spec, journal):
    files = stored(stub, journal, b"a", b"bb", b"ccc")
    stub.append(journal, b"open")
    assert [(one.begin, one.end, one.path_postfix) for one in files] == [
        (0, 1, "at=0"),
        (1, 3, "at=1"),
        (3, 6, "at=3"),
    ]
    assert digest(files[1]) == hashlib.sha1(b"bb").digest()
    assert files[0].backing_store == spec.fragment.stores[0]

    def page(**options):
        answer = stub.ListFragments(journal=journal, **options)
        return [one.spec.begin for one in answer.fragments], answer.next_page_token

    later = int(time.time()) + 60
    assert page(page_limit=2) == ([0, 1], 3)
    assert page(page_limit=2, next_page_token=3) == ([3, 6], 0)
    assert page(begin_mod_time=files[0].mod_time, end_mod_time=later) == ([0, 1, 3], 0)
    assert page(begin_mod_time=later) == ([6], 0)
    assert page(end_mod_time=files[0].mod_time - 60) == ([], 0)
    assert stub.content(journal, begin_mod_time=later) == b"open"
    assert stub.content(journal, begin_mod_time=files[0].mod_time) == b"abbcccopen"


def test_suspending_and_resuming(stub, journal):
    def suspension():
        suspend = stub.listed(journal).spec.suspend
        return enum_name(suspend, "level"), suspend.offset

    stub.append(journal, b"abc")
    assert status(stub.append(journal, suspend="SUSPEND_IF_FLUSHED")) == "OK"
    assert status(stub.append(journal, b"x", suspend="SUSPEND_NOW")) in ("NOT_ALLOWED", "SUSPENDED")
    assert status(stub.append(journal, suspend="SUSPEND_NOW")) == "SUSPENDED"
    assert status(stub.append(journal, b"x", suspend="SUSPEND_NO_RESUME")) == "SUSPENDED"
    assert status(stub.append(journal, offset=3, suspend="SUSPEND_KEEP")) == "OK"
    assert (suspension(), stub.content(journal)) == (("PARTIAL", 3), b"abc")
    assert stub.append(journal, b"d").commit.end == 4
    assert suspension()[0] == "NONE"


def test_a_store_is_checked(stub, tmp_path):
    (tmp_path / "good").mkdir()
    (tmp_path / "bad").write_text("a file")
    good = stub.FragmentStoreHealth(
        fragment_store=f"file://{tmp_path}/good/", check_delete=True, check_delete_prefix="in/"
    )
    assert (status(good), good.store_health_error) == ("OK", "")
    assert list(tmp_path.glob("good/in/*")) == []
    bad = stub.FragmentStoreHealth(fragment_store=f"file://{tmp_path}/bad/")
    assert status(bad) == "FRAGMENT_STORE_UNHEALTHY"
    assert bad.store_health_error
