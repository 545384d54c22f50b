import asyncio
import contextlib
import gc
import io
import os
import queue
import random
from pathlib import Path

import pytest

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.journals import JournalClient
from newsreel.model import errors
from newsreel.model.spec import JournalSpec
from newsreel.model.values import Commit, Head
from newsreel.testing import eventually
from newsreel.wire import messages as wire
from newsreel.wire.link import Link
from tests.support.journals import Load, make_journal, read_all, refusal
from tests.support.proxy import Proxy


@pytest.mark.parametrize("sync", [False, True])
async def test_appends_of_any_size_apply_whole_and_in_call_order(client, sync):
    name = await make_journal(client, sync=sync, length=1 << 20)
    rng = random.Random(1)
    sizes = [0, 1, 1 << 20, (1 << 20) + 1, 9 << 20, *(rng.randrange(5000) for _ in range(500))]
    rng.shuffle(sizes)
    contents = [rng.randbytes(size) for size in sizes]
    commits = await asyncio.gather(*(client.append(name, data) for data in contents))
    whole = await read_all(client, name)
    assert whole == b"".join(contents)
    assert [whole[commit.begin : commit.end] for commit in commits] == contents
    ends = {commit.end for commit in commits}
    assert {fragment.end for fragment in await client.fragments(name)} <= ends


async def test_large_appends_of_two_clients_never_interleave(client):
    name = await make_journal(client)
    async with JournalClient(client.url) as other:
        ours, theirs = await asyncio.gather(
            client.append(name, b"a" * (5 << 20)), other.append(name, io.BytesIO(b"b" * (5 << 20)))
        )
    assert await read_all(client, name, ours.begin, end=ours.end) == b"a" * (5 << 20)
    assert await read_all(client, name, theirs.begin, end=theirs.end) == b"b" * (5 << 20)


async def test_a_failed_offset_check_fails_its_own_append_alone(client):
    name = await make_journal(client)
    outcomes = await asyncio.gather(
        client.append(name, b"one", offset=0),
        client.append(name, b"late", offset=0),
        client.append(name, b"x" * (2 << 20), offset=1),
        client.append(name, b"two"),
        return_exceptions=True,
    )
    assert (outcomes[0], outcomes[3]) == (Commit(0, 3), Commit(3, 6))
    assert [(type(error), error.head) for error in outcomes[1:3]] == [
        (errors.WrongOffsetError, 3)
    ] * 2
    assert await read_all(client, name) == b"onetwo"


async def test_registers_fence_an_old_owner(client):
    name = await make_journal(client)
    await client.append(name, b"a", check_registers={"owner": "x"}, set_registers={"owner": "a"})
    await client.append(name, b"", set_registers={"owner": "b", "step": "1"})
    with pytest.raises(errors.RegisterMismatchError) as refused:
        await client.append(name, b"stale", check_registers={"owner": "a"})
    assert refused.value.registers == {"owner": "b", "step": "1"}
    await client.append(name, b"b", check_registers="owner in (b,c)", set_registers={"step": None})
    assert await client.head(name) == Head(2, {"owner": "b"})


async def test_registers_are_bounded(client):
    name = await make_journal(client)
    with pytest.raises(errors.LimitExceededError, match="registers"):
        await client.append(name, b"a", set_registers={f"r{n}": "v" * 1000 for n in range(20)})
    assert await client.append(name, b"b") == Commit(0, 1)


@pytest.mark.parametrize("data", ["text", io.StringIO("text"), 7, None])
async def test_only_bytes_can_be_appended(client, data):
    with pytest.raises(errors.InvalidInputError, match="encode text first"):
        await client.append(await make_journal(client), data)


async def test_an_unknown_journal_is_named_with_its_nearest(client):
    await client.apply(JournalSpec("spelling/rides"))
    with pytest.raises(errors.JournalNotFoundError, match="Did you mean 'spelling/rides'"):
        await client.append("spelling/rdies", b"x")


async def test_flags_forbid_appends_or_reads(client):
    name = await make_journal(client)
    await client.append(name, b"a")
    await client.apply(JournalSpec(name, flags="O_RDONLY"))
    with pytest.raises(errors.NotAllowedError, match="read-only"):
        await client.append(name, b"b")
    assert await read_all(client, name) == b"a"
    await client.apply(JournalSpec(name, flags="O_WRONLY"))
    await client.append(name, b"c")
    with pytest.raises(errors.NotAllowedError, match="write-only"):
        await read_all(client, name)


async def test_a_stated_replication_is_never_lowered(client):
    name = await make_journal(client, replication=2)
    error = await refusal(client.url, lambda one: one.append(name, b"a"), "Start more brokers")
    assert isinstance(error, errors.InsufficientBrokersError)
    await client.apply(JournalSpec(name, replication=1))
    assert await client.append(name, b"b") == Commit(0, 1)


async def test_max_append_rate_holds_a_writer_back(client):
    name = await make_journal(client, max_append_rate=1000)
    await client.append(name, b"x" * 3_600_000)
    held = client.submit(name, b"an hour later")
    other = await make_journal(client)
    for _ in range(20):
        await client.append(other, b"unhindered")
    assert not held.done()
    await client.apply(JournalSpec(name))
    assert (await held).begin == 3_600_000


async def test_a_writer_that_stalls_or_dies_mid_append_holds_and_leaves_nothing(
    client, newsreel_broker
):
    def staged_files():
        targets = []
        for descriptor in Path(f"/proc/{newsreel_broker.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(descriptor))
        return [target for target in targets if "/staging/" in target]

    name = await make_journal(client)
    slow = await Link.connect(client.url)
    await slow.call(wire.Stage(0, 1_000_000, b"half of it"), type(None))
    assert await client.append(name, b"prompt") == Commit(0, 6)
    assert staged_files()
    slow.close()
    await eventually(lambda: not staged_files())
    assert await read_all(client, name) == b"prompt"


async def test_retries_after_lost_answers_never_duplicate_or_reorder(client):
    name = await make_journal(client, length=4096)
    async with (
        Proxy(client.url) as proxy,
        JournalClient(proxy.url) as unlucky,
        Load(unlucky, [name], in_flight=64, pause=0) as load,
    ):
        for _ in range(10):
            proxy.lose_answers, proxy.lost_bytes = True, 0
            await eventually(lambda: proxy.lost_bytes)
            proxy.cut()
            proxy.lose_answers = False
            await load.progress(100)
    await load.check(client)


async def test_a_retried_conditional_append_gets_its_first_answer(client):
    name = await make_journal(client)
    async with Proxy(client.url) as proxy, JournalClient(proxy.url) as unlucky:
        await unlucky.append(name, b"a")
        proxy.lose_answers = True
        outcome = unlucky.submit(name, b"b" * (1 << 19), offset=1)
        await eventually(lambda: proxy.lost_bytes)
        proxy.cut()
        proxy.lose_answers = False
        assert await outcome == Commit(1, 1 + (1 << 19))


async def test_an_unanswered_append_is_reported_as_unknown(client):
    name = await make_journal(client)
    async with Proxy(client.url) as proxy, JournalClient(proxy.url, timeout=2) as unlucky:
        await unlucky.append(name, b"a")
        proxy.lose_answers = True
        sent = unlucky.submit(name, b"b")
        await eventually(lambda: proxy.lost_bytes)
        proxy.refuse()
        with pytest.raises(errors.OutcomeUnknownError, match="once or not at all"):
            await sent
        with pytest.raises(errors.UnavailableError, match="cannot reach the broker"):
            await unlucky.append(name, b"never sent")
    assert await read_all(client, name) == b"ab"


async def test_closing_waits_for_appends_and_then_refuses_more(client):
    name = await make_journal(client)
    async with JournalClient(client.url) as brief:
        outcome = brief.submit(name, b"a")
    assert outcome.result() == Commit(0, 1)
    with pytest.raises(errors.ClosedError):
        await brief.append(name, b"b")


async def test_a_large_append_that_is_cancelled_unsent_fails_no_other(client):
    name = await make_journal(client)
    with io.BytesIO(b"x" * (3 << 20)) as file:
        abandoned, behind = client.submit(name, file), client.submit(name, b"behind")
        abandoned.cancel()
    assert await behind == Commit(0, 6)


def test_a_blocking_submit_takes_its_arguments_before_it_returns(newsreel_broker):
    with BlockingJournalClient(newsreel_broker.url) as client:
        client.apply(JournalSpec("blocking/reused"))
        file, registers, outcomes = io.BytesIO(), {}, []
        for number in range(50):
            file.seek(0)
            file.write(b"%2d" % number)
            file.seek(0)
            registers[f"key{number}"] = "set"
            outcomes.append(client.submit("blocking/reused", file, set_registers=registers))
            registers.clear()
        assert outcomes[-1].result().end == 100
        assert len(client.head("blocking/reused").registers) == 50
        whole = b"".join(chunk.data for chunk in client.read("blocking/reused"))
        assert whole == b"".join(b"%2d" % number for number in range(50))


async def test_appends_cancelled_before_they_are_sent_never_land(broker):
    async with JournalClient(broker.url) as client:
        name = await make_journal(client)
        await asyncio.to_thread(broker.kill)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.append(name, b"given up"), 0.05)
        wanted = client.submit(name, b"wanted")
        await asyncio.to_thread(broker.start)
        assert await wanted == Commit(0, 6)
        assert await read_all(client, name) == b"wanted"


async def test_an_append_that_timed_out_in_the_queue_does_not_land_later(client):
    name = await make_journal(client, max_append_rate=1000)
    await client.append(name, b"x" * 3_600_000)
    error = await refusal(
        client.url, lambda one: one.append(name, b"x"), "over its max_append_rate"
    )
    assert isinstance(error, errors.UnavailableError)
    name = await make_journal(client, max_append_rate=1000)
    async with JournalClient(client.url, timeout=0.5) as impatient:
        await client.append(name, b"x" * 5500)
        with pytest.raises(errors.OutcomeUnknownError):
            await impatient.append(name, b"queued")
        await impatient.journals()
        await client.apply(JournalSpec(name))
        assert await client.append(name, b"next") == Commit(5500, 5504)


def test_a_blocking_client_refuses_to_close_in_a_callback_and_logs_unread_failures(
    newsreel_broker, caplog
):
    with BlockingJournalClient(newsreel_broker.url) as client:
        refusals = queue.SimpleQueue()

        def close():
            try:
                client.close()
            except errors.InvalidInputError as error:
                refusals.put(error)

        inner(client).thread.call_soon(close)
        assert "own thread" in str(refusals.get(timeout=30))
        client.submit("never/made", b"x")
    gc.collect()
    assert "its outcome was never read: there is no journal 'never/made'" in caplog.text
