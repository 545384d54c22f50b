import collections

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from newsreel.broker.groups import core
from newsreel.broker.groups.assignment import assign
from newsreel.broker.groups.core import Core
from newsreel.broker.groups.state import AnyEntry, Groups
from newsreel.model.errors import LimitExceededError
from newsreel.model.groups import Heartbeat, Interest, Progress, Report

BOTH = {"rows/a": "id", "rows/b": "id"}


class Coordinator:
    def __init__(self, log=(), now=0.0):
        self.groups, self.log = Groups(), []
        for entry in log:
            self.record(entry)
        self.core = Core(self.groups, self.record, now)

    def record(self, entry):
        self.log.append(entry)
        self.groups.apply(msgspec.json.decode(msgspec.json.encode(entry), type=AnyEntry))

    def beat(self, member, now=0.0, **fields):
        return self.core.heartbeat("g", Heartbeat(member=member, lease=10, **fields), now)

    def join(self, member, now=0.0, journals=BOTH, version=1):
        starts = {name: Progress(0, table) for name, table in journals.items()}
        return self.beat(member, now, interest=Interest(version, "all", journals), starts=starts)


@given(st.integers(1, 40), st.lists(st.sets(st.integers(0, 7), min_size=1), min_size=1, max_size=6))
def test_partitions_are_spread_evenly_with_the_fewest_moves(count, memberships):
    owners = {}
    for members in memberships:
        names = sorted(map(str, members))
        targets = assign({f"t{n % 3}/{n}": names for n in range(count)}, owners)
        loads = [list(targets.values()).count(name) for name in names]
        assert max(loads) - min(loads) <= 1
        had = sorted((list(owners.values()).count(name) for name in names), reverse=True)
        could_stay = sum(map(min, had, sorted(loads, reverse=True)))
        assert sum(owners.get(name) == member for name, member in targets.items()) == could_stay
        owners = targets


@given(st.dictionaries(st.text("abc/", max_size=3), st.lists(st.sampled_from("wxyz"), min_size=1)))
def test_each_partition_goes_to_a_member_that_selects_it_and_then_stays(candidates):
    targets = assign(candidates, {})
    load = collections.Counter(targets.values())
    for name, some in candidates.items():
        assert targets[name] in some
        assert load[targets[name]] <= min(load[one] for one in some) + 1
    assert assign(candidates, targets) == targets


def test_a_partition_moves_when_its_owners_lease_ends_and_the_owner_is_then_fenced():
    coordinator = Coordinator()
    old = coordinator.join("old").grants
    assert coordinator.join("new", 5).grants == {}
    assert coordinator.beat("new", 9.9).grants == {}
    assert coordinator.beat("new", 10.1).grants.keys() == BOTH.keys()
    reports = {name: Report(grant.id, 7, 7) for name, grant in old.items()}
    coordinator.beat("old", 11, reports=reports, interest=Interest(1, "all", BOTH))
    assert [one.progress.number for one in coordinator.beat("new", 11).grants.values()] == [0, 0]


def test_a_late_report_takes_no_progress_back():
    coordinator = Coordinator()
    grant = coordinator.join("one").grants["rows/a"].id
    coordinator.beat("one", reports={"rows/a": Report(grant, 7, 7)})
    standing = coordinator.beat("one", reports={"rows/a": Report(grant, 3, 3)})
    assert standing.grants["rows/a"].progress.number == 7


def test_a_repeated_rewind_changes_nothing():
    coordinator = Coordinator()
    coordinator.join("one")
    rewind = ("g", "request", {"rows/a": Progress(2, "id")}, bool)
    coordinator.core.rewind(*rewind)
    grant = coordinator.beat("one").grants["rows/a"].id
    coordinator.beat("one", reports={"rows/a": Report(grant, 7, 7)})
    successor = Coordinator(coordinator.groups.snapshot())
    successor.core.rewind(*rewind)
    assert successor.beat("one").grants["rows/a"].progress.number == 7


def test_a_snapshot_keeps_members_grants_and_the_ids_that_were_used():
    coordinator = Coordinator()
    coordinator.join("gone")
    coordinator.beat("gone", leave=True)
    last = coordinator.join("one").grants["rows/a"].id
    coordinator.join("two")
    successor = Coordinator(coordinator.groups.snapshot(), now=100)
    assert successor.groups.size == coordinator.groups.size
    assert successor.beat("one", 109) == coordinator.beat("one")

    coordinator.core.tick(11)
    coordinator.core.delete("g", bool)
    assert (coordinator.groups.groups, coordinator.groups.size) == ({}, 0)
    assert Coordinator(coordinator.groups.snapshot()).join("one").grants["rows/a"].id > last


def test_a_log_that_lacks_its_first_entries_is_replayed():
    coordinator = Coordinator()
    coordinator.join("one")
    coordinator.beat("one", leave=True)
    coordinator.core.delete("g", bool)
    for first in range(len(coordinator.log)):
        assert Coordinator(coordinator.log[first:]).join("two").grants.keys() == BOTH.keys()


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_MEMBERS", 1, "members"),
        ("MAX_PARTITIONS", 2, "partitions"),
        ("MAX_PARTITION_NAME_BYTES", 15, "names"),
        ("MAX_SIZE", 7, "is full"),
    ],
)
def test_a_member_beyond_a_limit_is_refused_and_the_others_go_on(monkeypatch, limit, value, words):
    monkeypatch.setattr(core, limit, value)
    coordinator = Coordinator()
    before = coordinator.join("one")
    with pytest.raises(LimitExceededError, match=words):
        coordinator.join("two", journals={"rows/c": "id"})
    assert coordinator.beat("one") == before


def test_progress_in_journals_that_are_gone_is_forgotten_but_not_the_selector():
    coordinator = Coordinator()
    coordinator.join("one")
    coordinator.beat("one", leave=True)
    coordinator.core.forget("g", bool)
    assert list(coordinator.groups.get("g").partitions) == ["rows/a"]
    assert list(coordinator.groups.get("g").selectors) == ["all"]


def test_a_long_selector_counts_against_the_coordinators_size(monkeypatch):
    coordinator = Coordinator()
    with pytest.raises(LimitExceededError, match="selector takes"):
        coordinator.beat("one", interest=Interest(1, "x" * (2 << 20), BOTH))
    monkeypatch.setattr(core, "MAX_SIZE", 100)
    with pytest.raises(LimitExceededError, match="is full"):
        coordinator.beat("one", interest=Interest(1, "x" * (1 << 20), BOTH))
