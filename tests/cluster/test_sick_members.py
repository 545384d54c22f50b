import itertools
import random

from newsreel.cluster.membership import Member, sick_members


def member(name, cannot_reach="", **fields):
    return Member(name, "z", "h", f"http://{name}", "f", "p", cannot_reach=cannot_reach, **fields)


def test_the_one_that_nobody_reaches_is_sick_and_not_its_accusers():
    sick = sick_members([member("a", "c"), member("b", "c"), member("c")])
    assert list(sick) == ["c"]
    assert "cannot be reached by a, b" in sick["c"]


def test_the_one_that_reaches_nobody_is_sick_and_not_those_it_accuses():
    assert list(sick_members([member("a", "bc"), member("b"), member("c")])) == ["a"]


def test_what_a_faulty_or_leaving_member_says_counts_against_nobody():
    members = [member("a", "b", fault="full"), member("b", "cx"), member("c", "b", draining=True)]
    assert sick_members(members) == {"a": "full"}


def test_those_that_are_left_reach_each_other_whatever_the_order():
    for seed in range(300):
        rng = random.Random(seed)
        names = "abcdef"[: rng.randint(2, 6)]
        cuts = [pair for pair in itertools.permutations(names, 2) if rng.random() < 0.2]
        members = [member(one, [b for a, b in cuts if a == one]) for one in names]
        sick = sick_members(members)
        assert all(a in sick or b in sick for a, b in cuts), seed
        assert len(sick) < len(names), seed
        assert sick_members(rng.sample(members, len(members))) == sick, seed
