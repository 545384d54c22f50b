"""What a token for some journals can and cannot do, at the one place that decides."""

import asyncio
import time
import typing

import pytest

from newsreel import Change, FragmentSpec, JournalSpec
from newsreel.broker.server import rights
from newsreel.client.acks import cut_behind
from newsreel.client.journals import change_table, deleted_journals, erase_deleted
from newsreel.model.errors import (
    ConflictError,
    ForbiddenError,
    InvalidSpecError,
    JournalNotFoundError,
    UnavailableError,
)
from newsreel.model.selector import Selector
from newsreel.model.table_changes import Alteration
from newsreel.model.transactions import Partitioning
from newsreel.wire import messages as wire
from newsreel.wire.auth.scopes import table_terms
from newsreel.wire.auth.tokens import CLIENT, Claims, Keys
from newsreel.wire.link import Bearer, Link
from tests.support.journals import append_unchecked, read_all

# The capabilities of which each operation needs one.
OPERATIONS = {
    "append": ("append", lambda client, name: client.append(name, b"1\n")),
    "stage": ("append", lambda client, name: client.append(name, b" " * (1 << 20) + b"1\n")),
    "read": ("read", lambda client, name: read_all(client, name)),
    "tail": ("read", lambda client, name: anext(client.read(name, 0, follow=True))),
    "fragments": ("read", lambda client, name: client.fragments(name, sign=60)),
    "head": ("read append apply", lambda client, name: client.head(name)),
    "describe": ("list read append apply", lambda client, name: client.journal(name)),
    "locate": ("list read append apply", lambda client, name: client.locate(name)),
    "flush": ("append apply", lambda client, name: client.flush(name)),
    "reset-head": ("append apply", lambda client, name: client.reset_head(name)),
    "suspend": ("append apply", lambda client, name: client.suspend(name)),
    "prune": ("apply", lambda client, name: client.prune(name)),
    "delete": ("apply", lambda client, name: client.apply(Change(name, None), dry_run=True)),
}


@pytest.fixture
async def tables(admin, mine, theirs):
    for table in (mine, theirs):
        await admin.apply(JournalSpec(f"{table}/part=000", labels={"table": table}))
        await append_unchecked(admin, f"{table}/part=000", f"of {table}".encode())
    return f"{mine}/part=000", f"{theirs}/part=000"


@pytest.fixture
def by_label(client_with, secrets, mine):
    return client_with(secrets.token("all", f"table={mine}"))


@pytest.fixture
def by_name(client_with, secrets, mine):
    return client_with(secrets.token("all", f"prefix={mine}/"))


@pytest.mark.parametrize("capability", ["list", "read", "append", "apply", "replicate"])
async def test_each_capability_allows_just_its_operations(client_with, secrets, tables, capability):
    client = client_with(secrets.token(capability))
    allowed = set()
    for name, (_, operation) in OPERATIONS.items():
        try:
            await operation(client, tables[0])
            allowed.add(name)
        except ForbiddenError as error:
            assert "lacks the capability" in str(error)  # noqa: PT017
    assert allowed == {
        name for name, (needs, _) in OPERATIONS.items() if capability in needs.split()
    }


async def test_a_journal_out_of_reach_is_as_a_missing_one(by_label, admin, tables, theirs):
    async def refusal(operation, name):
        with pytest.raises(JournalNotFoundError) as error:
            await operation(by_label, name)
        return repr((error.value, vars(error.value))).replace(name, "NAME")

    for _, operation in OPERATIONS.values():
        await operation(by_label, tables[0])
        near_miss = await refusal(operation, f"{theirs}/part=001")
        assert await refusal(operation, tables[1]) == near_miss
        assert theirs not in near_miss
    assert await by_label.find(tables[1]) is None
    assert await read_all(admin, tables[1]) == f"of {theirs}".encode()


async def test_listings_hold_only_what_is_in_reach(
    by_label, admin, client_with, secrets, secured, tables, theirs
):
    hidden = f"{secured.lake.as_uri()}/{theirs}/"
    await admin.apply(JournalSpec(f"{theirs}/far", fragment=FragmentSpec(stores=[hidden])))
    for selector in ("", "table", f"name in ({','.join(tables)})"):
        assert [one.name for one in await by_label.journals(selector)] == [tables[0]]
    assert await by_label.journals(f"table={theirs}") == []
    assert hidden in await admin.store_health(f"prefix={theirs}/")
    assert list(await by_label.store_health()) == [f"{secured.store.as_uri()}/"]
    with pytest.raises(ForbiddenError):
        await by_label.check_store(hidden)
    assert [(one.primaries, one.replicas) for one in await by_label.brokers()] == [(0, 0)]
    with pytest.raises(InvalidSpecError) as clash:
        await client_with(secrets.token("all", f"name={theirs}")).apply(JournalSpec(theirs))
    assert "far" not in str(clash.value)
    assert "part=" not in str(clash.value)


async def test_a_deleted_journal_is_in_reach_only_by_its_name(
    by_label, by_name, admin, tables, mine, theirs
):
    for name in tables:
        await admin.flush(name)
        await admin.delete(name)
    assert [one.name for one in await deleted_journals(by_name, "")] == [tables[0]]
    assert await deleted_journals(by_label, "") == []
    for client, name in ((by_label, tables[0]), (by_name, tables[1])):
        with pytest.raises((ForbiddenError, JournalNotFoundError)):
            await erase_deleted(client, name)
    assert len(await erase_deleted(by_name, tables[0])) == 1
    assert [one.has_bytes for one in await deleted_journals(admin, f"{mine}/")] == [False]
    assert [one.has_bytes for one in await deleted_journals(admin, f"{theirs}/")] == [True]

    await admin.apply(JournalSpec(tables[1]))
    with pytest.raises(ConflictError, match="made again"):
        await erase_deleted(admin, tables[1])
    assert await read_all(admin, tables[1]) == f"of {theirs}".encode()


async def test_a_narrow_token_cannot_widen_itself(
    by_label, by_name, admin, secured, tables, mine, theirs
):
    own = {"table": mine}
    await admin.apply(JournalSpec(f"{mine}/gone", labels={"table": theirs}))
    await append_unchecked(admin, f"{mine}/gone", b"secret")
    await admin.delete(f"{mine}/gone")
    lake, before = secured.lake.as_uri(), [one.spec for one in await admin.journals()]

    def stored_in(url):
        return JournalSpec(f"{mine}/new", labels=own, fragment=FragmentSpec(stores=[url]))

    attempts = {
        "relabel theirs": (by_label, JournalSpec(tables[1], labels=own)),
        "give mine away": (by_label, JournalSpec(tables[0], labels={"table": theirs})),
        "join their table too": (
            by_label,
            JournalSpec(tables[0], labels={"table": [mine, theirs]}),
        ),
        "join it from my folder": (by_name, JournalSpec(f"{mine}/new", labels={"table": theirs})),
        "create outside": (by_name, JournalSpec(f"{theirs}/new")),
        "revive their deleted one": (by_label, JournalSpec(f"{mine}/gone", labels=own)),
        "take their name": (by_label, JournalSpec(f"newsreel-ingest/{theirs}", labels=own)),
        "a deeper folder": (by_label, stored_in(f"{lake}/{theirs}/")),
        "a rewritten path": (by_label, stored_in(f"{lake}/?find={mine}/new&replace={tables[1]}")),
    }
    for name, (client, spec) in attempts.items():
        with pytest.raises(ForbiddenError):
            await client.apply(JournalSpec(f"{mine}/beside", labels=own), spec)
        assert [one.spec for one in await admin.journals()] == before, name
    with pytest.raises(ForbiddenError, match="whole cluster"):
        await by_label.restore(read_only=True)
    await by_label.apply(stored_in(lake), JournalSpec(tables[0], labels=own | {"team": "a"}))
    await by_name.delete(tables[0])
    await by_name.apply(JournalSpec(tables[0], labels=own))


async def test_relabelling_takes_effect_on_open_connections(by_label, admin, tables):
    await append_unchecked(by_label, tables[0], b" and more")
    tail = by_label.read(tables[0], 0, follow=True)
    await anext(tail)
    waiting = asyncio.ensure_future(drain(tail))
    await admin.apply(JournalSpec(tables[0], labels={"table": "other"}))
    await append_unchecked(admin, tables[0], b"secret")
    with pytest.raises(JournalNotFoundError):
        await by_label.append(tables[0], b"late")
    assert b"secret" not in await waiting
    assert (await read_all(admin, tables[0])).endswith(b"secret")


async def drain(tail):
    seen = b""
    with pytest.raises(JournalNotFoundError):  # noqa: PT012
        async for chunk in tail:
            seen += chunk.data
    return seen


async def test_a_token_may_read_more_than_it_may_change(client_with, secrets, tables, mine, theirs):
    claims = Claims(
        CLIENT, Selector(tuple(table_terms(mine))), time.time() + 600, "", (f"{theirs}/",)
    )
    client = client_with(Keys(secrets.key).sign(claims))
    assert [one.name for one in await client.journals()] == list(tables)
    for needs, operation in OPERATIONS.values():
        if "read" in needs:
            await operation(client, tables[1])
        else:
            with pytest.raises(ForbiddenError, match="may only read"):
                await operation(client, tables[1])
    with pytest.raises(ForbiddenError):
        await client.apply(JournalSpec(tables[1]))


async def test_a_writer_may_cut_a_table_after_a_lost_race_and_do_no_more(
    client_with, secrets, admin, tables, mine
):
    writer = client_with(secrets.token("append", f"table={mine}"))
    partitioning = Partitioning.of((await admin.journal(tables[0])).table)
    await admin.apply(JournalSpec(f"{mine}/part=001", {"table": mine}))
    ends = {tables[0]: (await writer.append(tables[0], b"{}\n")).end}
    await asyncio.gather(*(cut_behind(writer, ends, {tables[0]: partitioning}) for _ in range(2)))
    record = (await admin.journal(tables[0])).table
    assert record.cuts[-1].offsets == ends
    for step in ("pause", "resume", Alteration(add={"x": "int"})):
        with pytest.raises(ForbiddenError):
            await change_table(writer, wire.ChangeTable(0, mine, step, record.stamp))


async def test_a_token_for_part_of_a_keyed_table_cannot_draw_its_keys(
    client_with, secrets, admin, mine
):
    await admin.apply(JournalSpec(f"{mine}/a/0", {"table": mine, "key-column": "id"}))
    tenant = client_with(secrets.token("all", f"prefix={mine}/b/"))
    with pytest.raises(ForbiddenError):
        await tenant.apply(JournalSpec(f"{mine}/b/0", {"table": mine}))


async def test_an_append_that_skips_open_is_judged_too(secured, secrets, admin, tables, mine):
    token = secrets.token("all", f"table={mine}")
    link = await Link.connect(secured.url, Bearer(secrets.credentials(token)))
    head = await admin.head(tables[1])
    with pytest.raises(UnavailableError, match="changing brokers"):
        await link.call(wire.Append(0, tables[1], 1, 1, 0, 0, b"intruder"), object)
    link.close()
    assert await admin.head(tables[1]) == head


def test_every_message_that_a_client_sends_has_a_stated_need():
    unjudged = {wire.Ping, wire.Cancel, wire.Credit, wire.Authorize, wire.Narrow}
    between_brokers = {
        k for k in typing.get_args(wire.ToBroker) if 50 <= k.__struct_config__.tag < 70
    }
    assert set(typing.get_args(wire.ToBroker)) - unjudged - between_brokers == set(rights._NEEDS)
