"""Tokens that a broker makes from a caller's own, as for Spark's tasks."""

import itertools
import random
import time

import pytest

from newsreel.broker.server.gate import Gate
from newsreel.client.journals import source_of
from newsreel.model.errors import (
    ForbiddenError,
    JournalNotFoundError,
    LimitExceededError,
    UnauthenticatedError,
)
from newsreel.model.selector import Selector, Term, parse_selector
from newsreel.model.spec import JournalSpec
from newsreel.wire import messages as wire
from newsreel.wire.auth.scopes import narrowed
from newsreel.wire.auth.tokens import (
    CLIENT,
    EVERY,
    Capability,
    Claims,
    Keys,
    new_key,
    unverified_claims,
)

NAMES = ["a/1", "a/2", "ab/1", "b/1"]
TERMS = [
    *(Term("name", name) for name in NAMES),
    *(Term("name", start, prefix=True) for start in ("a", "a/", "b/")),
    *(Term("tag", value) for value in ("", "x", "y", "xy")),
    Term("tag", "x", prefix=True),
]
JOURNALS = [
    {"name": name} | ({"tag": tags} if tags else {})
    for name, tags in itertools.product(NAMES, [(), ("x",), ("y",), ("xy",), ("x", "y")])
]


def test_it_covers_all_that_both_selectors_do_and_nothing_beyond_the_tokens():
    chance = random.Random(15)

    def any_selector():
        return Selector(*(tuple(chance.sample(TERMS, chance.randrange(n))) for n in (4, 2)))

    for _ in range(2000):
        own, asked = any_selector(), any_selector()
        made = narrowed(Claims(EVERY, own, 9), Claims(EVERY, asked, 9)).selector
        tagged_twice = all(any(t.name == "tag" for t in one.include) for one in (own, asked))
        for labels in JOURNALS:
            both = own.matches(labels) and asked.matches(labels)
            most = own.matches(labels) if tagged_twice else both
            assert both <= made.matches(labels) <= most, (own, asked, labels)


@pytest.mark.parametrize(
    ("own", "asked", "may_apply"),
    [
        ("", "table=b", True),
        ("prefix=a/", "prefix=a/b/", True),
        ("prefix=a/", "table=b", False),  # It could put that label on journals in a/.
        ("table=a", "prefix=b/", False),  # It could create journals in b/.
        ("!secret", "prefix=b/", False),
    ],
)
def test_it_may_change_specs_only_where_that_gives_no_new_right(own, asked, may_apply):
    made = narrowed(Claims(EVERY, parse_selector(own), 9), Claims(EVERY, parse_selector(asked), 9))
    assert made.capabilities.names == ["apply"] * may_apply + ["read", "append"]


def test_it_gains_no_capability_folder_or_time():
    own = Claims(Capability.READ, parse_selector("prefix=a/"), 100.5, "ann", ("b/", "c/"))
    wanted = Claims(EVERY, Selector(), 200, reads=("c/", "d/"))
    assert narrowed(own, wanted) == Claims(Capability.READ, own.selector, 100, "ann", ("c/",))
    with pytest.raises(LimitExceededError, match="200 terms"):
        narrowed(own, Claims(EVERY, Selector((Term("a"),) * 201)))


def test_it_ends_with_the_key_of_the_token_that_it_came_from():
    old, new, claims = new_key(), new_key(), Claims(CLIENT, expires=time.time() + 60)
    made = Gate(Keys.watch(f"{new},{old}", None)).narrow(Keys(old).sign(claims), claims)
    assert Keys(old).verify(made)
    with pytest.raises(UnauthenticatedError):
        Keys(new).verify(made)


def test_a_caller_who_needs_no_token_is_given_none():
    wanted = Claims(CLIENT, expires=time.time() + 60)
    assert Gate().narrow("any", wanted) == ""
    assert Gate(Keys.watch(f"{new_key()},AA==", None)).narrow("", wanted) == ""


async def test_a_broker_makes_one_for_a_good_token_only(admin, client_with, secrets, mine, theirs):
    await admin.apply(JournalSpec(f"{mine}/a"), JournalSpec(f"{theirs}/a"))
    call = wire.Narrow(0, Capability.READ.value, parse_selector(f"prefix={mine}/"), [], 60)
    for bad in ("", secrets.forged_token(), secrets.token(seconds=-2)):
        with pytest.raises(UnauthenticatedError):
            await source_of(client_with(bad)).call(call, str)
    token = await source_of(admin).call(call, str)
    assert 0 < unverified_claims(token).seconds_left <= 60
    task = client_with(token)
    assert (await task.head(f"{mine}/a")).offset == 0
    with pytest.raises(JournalNotFoundError):
        await task.head(f"{theirs}/a")
    with pytest.raises(ForbiddenError):
        await task.append(f"{mine}/a", b"row\n")
