"""A coordinator appends with a broker's rights, so it must ask no less of its caller."""

import pytest

from newsreel.client.journals import source_of
from newsreel.messages.publish.acks import decide, remembered_answer
from newsreel.model.coordination import TRANSACTIONS, log_for
from newsreel.model.errors import (
    ForbiddenError,
    InvalidInputError,
    JournalNotFoundError,
    OutcomeUnknownError,
)
from newsreel.model.spec import JournalSpec
from newsreel.model.transactions import Idempotency, Partitioning
from newsreel.wire import messages as wire
from newsreel.wire.link import Link


@pytest.fixture
async def tables(admin, mine, theirs):
    names = [f"{table}/part=00{part}" for table in (mine, theirs) for part in range(2)]
    await admin.apply(
        *(JournalSpec(one, {"table": one.split("/")[0]}, schema={"id": "int"}) for one in names)
    )
    return names[:2], names[2:]


async def heads(admin, names):
    return [(await admin.head(name)).offset for name in names]


async def test_a_commit_needs_the_right_to_append_to_every_journal(
    client_with, secrets, admin, mine, tables
):
    (own, others), line = tables, b"{}\n"
    writer = client_with(secrets.token("append", f"table={mine}"))
    with pytest.raises(JournalNotFoundError):
        await decide(writer, dict.fromkeys([own[0], others[0]], line), {}, None)
    with pytest.raises(JournalNotFoundError):
        await remembered_answer(writer, "key", others)
    with pytest.raises(ForbiddenError):
        await decide(client_with(secrets.token("read")), dict.fromkeys(own, line), {}, None)
    assert await heads(admin, own + others) == [0] * 4
    await decide(writer, dict.fromkeys(own, line), {}, None, Idempotency("key", answer=b"mine"))
    assert await heads(admin, own) == [3, 3]
    assert await remembered_answer(admin, "key", others) is None


async def test_bytes_that_state_no_table_are_checked_as_any_append_is(admin, tables):
    committed = await decide(admin, dict.fromkeys(tables[0], b'{"id":"text"}\n'), {}, None)
    assert (committed.ends, await heads(admin, tables[0])) == ({}, [0, 0])


async def test_no_client_token_reaches_a_coordinators_log(admin, tables):
    await decide(admin, dict.fromkeys(tables[0], b"{}\n"), {}, None)
    log = log_for(TRANSACTIONS, tables[0][0])
    for request in (
        admin.append(log, b"{}\n"),
        admin.head(log),
        source_of(admin).call(wire.Read(0, log, 0, 1, False, 1), list),
        decide(admin, dict.fromkeys([tables[0][0], log], b"{}\n"), {}, None),
    ):
        with pytest.raises(InvalidInputError, match="stores reserve"):
            await request


@pytest.mark.parametrize("covers_table", [True, False])
async def test_a_coordinator_cuts_only_for_a_caller_who_may(
    client_with, secrets, admin, mine, tables, covers_table
):
    own = tables[0]
    dealt = dict.fromkeys(own, Partitioning.of((await admin.journal(own[0])).table))
    await admin.append(own[0], b"{}\n")
    await admin.apply(JournalSpec(f"{mine}/part=002", {"table": mine}))
    selector = f"table={mine}" if covers_table else f"name in ({', '.join(own)})"
    writer = client_with(secrets.token("append", selector))
    committed = await decide(writer, dict.fromkeys(own, b"{}\n"), dealt, None)
    cuts = (await admin.journal(own[0])).table.cuts
    assert (len(cuts), sorted(committed.uncut)) == ((2, []) if covers_table else (1, own))


async def test_a_commit_is_in_doubt_if_its_link_is_closed_for_another_message(
    client_with, secrets, tables, monkeypatch
):
    start = Link.start

    def start_and_overstep(link, call, listener):
        start(link, call, listener)
        if isinstance(call, wire.Commit):
            link.send(wire.Withdraw(tables[0][0], "epoch"))

    monkeypatch.setattr(Link, "start", start_and_overstep)
    writer = client_with(secrets.token("append"))
    with pytest.raises(OutcomeUnknownError):
        await decide(writer, dict.fromkeys(tables[0], b"{}\n"), {}, None)


async def test_no_client_token_reads_as_a_broker(admin, tables):
    with pytest.raises(ForbiddenError):
        await source_of(admin).call(
            wire.Read(0, tables[0][0], 0, 1, False, 1, by_broker=True), list
        )
