"""Going on from files that Gazette wrote."""

import json
import urllib.request

import pytest

import newsreel
from newsreel.gateway.gazette.messages import protocol
from newsreel.model.fragment import Codec
from newsreel.model.spec import Change
from newsreel.model.spec_yaml import parse_specs
from newsreel.store import notes
from newsreel.store.fragments import write_fragment
from tests.gateway.gazette.stubs import status

CONTENT = b"0123456789abcdef"


@pytest.fixture
def store(tmp_path):
    return f"{tmp_path.as_uri()}/"


def write(store, name, *ranges):
    for begin, end in ranges:
        piece = CONTENT[begin:end]
        write_fragment(store, name, begin, end, Codec.SNAPPY, "", lambda piece=piece: [piece])


def apply(stub, name, store, **fields):
    spec = protocol.JournalSpec(name=name, replication=1, fragment={"stores": [store]}, **fields)
    assert status(stub.upsert(spec)) == "OK"


def reset_head(stub, name):
    """As gazctl does it."""
    [head] = stub.Read(journal=name, offset=-1, metadata_only=True)
    assert status(head) == "OFFSET_NOT_YET_AVAILABLE"
    return stub.append(name, offset=head.offset, suspend="SUSPEND_KEEP")


def test_overlapping_files_go_on_at_their_end_after_reset_head(stub, client, name, store):
    write(store, name, (2, 8), (4, 6), (5, 12), (11, 16))
    apply(stub, name, store)
    assert stub.content(name) == CONTENT[2:]
    first = stub.ListFragments(journal=name, page_limit=1)
    rest = stub.ListFragments(journal=name, next_page_token=first.next_page_token)
    assert [one.spec.begin for one in (*first.fragments, *rest.fragments)] == [2, 5, 11]
    assert status(stub.append(name, b"x")) == "INDEX_HAS_GREATER_OFFSET"
    assert status(stub.append(name, suspend="SUSPEND_KEEP")) == "INDEX_HAS_GREATER_OFFSET"
    assert status(stub.append(name, offset=12, suspend="SUSPEND_KEEP")) == "WRONG_APPEND_OFFSET"

    assert reset_head(stub, name).commit.end == 16
    assert client.append(name, b"g").begin == 16
    # The missing beginning counts as pruned.
    assert b"".join(chunk.data for chunk in client.read(name)) == CONTENT[2:] + b"g"


def test_the_offset_of_a_suspension_is_never_reused(client, name, store):
    text = (
        f"{{name: {name}, fragment: {{stores: ['{store}']}}, suspend: {{level: FULL, offset: 9}}}}"
    )
    for _ in range(2):
        client.apply(*parse_specs(text, "specs.yaml"))
    assert client.append(name, b"x").begin == 9
    assert [chunk.offset for chunk in client.read(name)] == [9]


@pytest.mark.parametrize(("offset", "outcome"), [(8, "OK"), (4, "INDEX_HAS_GREATER_OFFSET")])
def test_a_suspension_counts_unless_files_go_beyond_it(stub, name, store, offset, outcome):
    write(store, name, (0, 8))
    apply(stub, name, store, suspend={"level": "PARTIAL", "offset": offset})
    assert status(stub.append(name, b"x", offset=8)) == outcome


@pytest.mark.parametrize("door", ["grpc", "yaml"])
def test_a_store_that_is_wrong_at_first_writes_no_history_off(stub, client, name, store, door):
    suspend = {"level": "PARTIAL", "offset": 8}
    if door == "grpc":
        apply(stub, name, store, suspend=suspend)
    else:
        spec = {"name": name, "fragment": {"stores": [store]}, "suspend": suspend}
        client.apply(*parse_specs(json.dumps(spec), "specs.yaml"))
    with pytest.raises(newsreel.GapError, match="are lost"):
        list(client.read(name))
    write(store, name, (0, 8))
    assert b"".join(chunk.data for chunk in client.read(name)) == CONTENT[:8]
    assert client.append(name, b"x").begin == 8


def test_a_takeover_that_a_store_stops_can_be_made_again(client, name, tmp_path):
    (tmp_path / "lake").symlink_to("lake")
    fragment = newsreel.FragmentSpec(stores=[f"{tmp_path.as_uri()}/lake/"])
    change = Change(name, newsreel.JournalSpec(name, fragment=fragment), head=9, emptied=True)
    with pytest.raises(newsreel.StoreError, match=r"applied, but .* not taken over"):
        client.apply(change)
    (tmp_path / "lake").unlink()
    client.apply(change)
    assert client.append(name, b"x").begin == 9


def test_a_mounts_missing_beginning_was_pruned_unless_newsreel_wrote_it(stub, client, name, store):
    write(store, name, (2, 8))
    apply(stub, name, store, flags=1)
    assert [(chunk.offset, chunk.data) for chunk in client.read(name)] == [(2, CONTENT[2:8])]
    with urllib.request.urlopen(f"{client.url}/{name}") as answer:
        assert answer.read() == CONTENT[2:8]
    notes.write_head_claim(store, notes.HeadClaim(name, 0, 1))
    with pytest.raises(newsreel.GapError, match="are lost"):
        list(client.read(name))


def test_a_mounted_journal_is_not_taken_over(stub, client, name, store):
    write(store, name, (0, 8))
    apply(stub, name, store, flags=1, suspend={"level": "PARTIAL", "offset": 8})
    assert reset_head(stub, name).commit.end == 8
    with pytest.raises(newsreel.NotAllowedError, match="never written"):
        client.prune(name, end=8)


@pytest.mark.parametrize("mark", ["claim", "note"])
def test_files_of_another_newsreel_cluster_may_not_be_all_that_it_wrote(stub, name, store, mark):
    write(store, name, (0, 8))
    if mark == "claim":
        notes.write_head_claim(store, notes.HeadClaim(name, 0, 1))
    else:
        notes.write_journal_note(store, notes.JournalNote(newsreel.JournalSpec(name), 2))
    apply(stub, name, store, suspend={"level": "PARTIAL", "offset": 8})
    assert status(stub.append(name, b"x")) == "INDEX_HAS_GREATER_OFFSET"
    assert reset_head(stub, name).commit.end >= 1 << 40
