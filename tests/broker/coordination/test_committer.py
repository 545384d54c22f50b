"""A decided transaction is finished, whatever stands in the way of its ACKs for a while."""

import asyncio
import shutil
import types
import urllib.request

import pytest
from msgspec.structs import replace

from newsreel.broker.coordination import committer, coordinators
from newsreel.client.acks import append_ack
from newsreel.client.journals import JournalClient
from newsreel.formats.errors import RecordError
from newsreel.messages.publish.acks import commit_acks
from newsreel.model.errors import (
    DamagedDataError,
    InvalidInputError,
    LimitExceededError,
)
from newsreel.model.spec import JournalSpec
from newsreel.model.transactions import Guard
from newsreel.testing import eventually

ACKS = {"left": b"ack\n", "right": b"ack\n"}


@pytest.fixture
def obstacle(monkeypatch):
    """ACKs for "right" are refused while it `stands`, and afterwards take a while."""
    obstacle = types.SimpleNamespace(stands=True, was_met=asyncio.Event())

    async def append(client, journal, *rest):
        if journal == "right":
            obstacle.was_met.set()
            if obstacle.stands:
                raise InvalidInputError("its store is not allowed.")
            await asyncio.sleep(0.2)
        return await append_ack(client, journal, *rest)

    monkeypatch.setattr(committer, "append_ack", append)
    return obstacle


async def decide_and_leave(client, obstacle):
    await client.apply(*map(JournalSpec, ACKS))
    for name in ACKS:
        await client.append(name, b"row\n")
    deciding = asyncio.create_task(commit_acks(client, ACKS, {}))
    await obstacle.was_met.wait()
    deciding.cancel()


async def contents(client, name):
    return b"".join([chunk.data async for chunk in client.read(name)])


async def has_ack(client, name):
    return b"ack" in await contents(client, name)


async def gauges(broker):
    def scrape():
        with urllib.request.urlopen(
            f"{broker.context.membership.member.url}/debug/metrics"
        ) as page:
            return page.read().decode().splitlines()

    pairs = (line.rsplit(" ", 1) for line in await asyncio.to_thread(scrape) if line[:1] != "#")
    return {name: float(value) for name, value in pairs}


async def test_a_refusal_that_an_operator_can_lift_is_shown_and_waited_out(serve, obstacle):
    async with serve() as (broker, client):
        await decide_and_leave(client, obstacle)
        shown = await gauges(broker)
        assert shown["newsreel_unfinished_transactions"] == 1
        assert shown["newsreel_transaction_wait_seconds"] > 0
        obstacle.stands = False
        await eventually(lambda: has_ack(client, "right"))


async def test_a_clean_stop_leaves_no_transaction_torn_in_the_store(serve, obstacle, tmp_path):
    obstacle.stands = False
    async with serve() as (_, client):
        await decide_and_leave(client, obstacle)
    async with JournalClient((tmp_path / "store").as_uri()) as bucket:
        assert [await contents(bucket, name) for name in ACKS] == [b"row\nack\n"] * 2


async def stop_with_one_unfinished(serve, obstacle, monkeypatch):
    async with serve() as (_, client):
        await decide_and_leave(client, obstacle)
        monkeypatch.setattr(coordinators, "_SETTLE_SECONDS", 0.05)
    monkeypatch.setattr(coordinators, "_SETTLE_SECONDS", 60)
    obstacle.stands = False


async def test_a_sole_broker_finishes_before_it_says_that_it_is_ready(serve, obstacle, monkeypatch):
    await stop_with_one_unfinished(serve, obstacle, monkeypatch)
    async with serve() as (_, client):
        assert await has_ack(client, "right")


async def test_a_journal_that_is_restored_later_gets_its_ack(
    serve, obstacle, monkeypatch, tmp_path, caplog
):
    await stop_with_one_unfinished(serve, obstacle, monkeypatch)
    shutil.rmtree(tmp_path / "data")
    async with serve() as (_, client):
        await client.restore(selector="name=left")
        await eventually(lambda: "has not been restored" in caplog.text)
        await client.restore()
        await eventually(lambda: has_ack(client, "right"))


async def test_a_writer_learns_of_acks_that_can_never_land(serve):
    async with serve(max_append=1 << 20) as (_, client):
        await client.apply(JournalSpec("left"), JournalSpec("right"))
        with pytest.raises(LimitExceededError, match="--max-append"):
            await commit_acks(client, ACKS | {"right": b"ack\n" * 300_000}, {})
        assert await contents(client, "left") == b""
        await client.apply(JournalSpec("typed", {"table": "t"}, schema={"id": "int"}))
        with pytest.raises(RecordError):
            await commit_acks(client, {"left": b"ack\n", "typed": b"no JSON\n"}, {})


@pytest.mark.parametrize("hindrance", ["write-only", "pruned"])
async def test_an_ack_that_its_journal_has_forgotten_is_not_repeated(serve, hindrance):
    async with serve() as (_, client):
        await client.apply(spec := JournalSpec("left"))
        await client.append("left", b"row\n")
        first, second = (Guard(7, clock, 1, 4) for clock in (16, 32))
        await append_ack(client, "left", b"1st\n", None, first)
        await client.flush("left")
        await append_ack(client, "left", b"2nd\n", None, second)
        if hindrance == "pruned":
            await client.prune("left", end=8)
        else:
            await client.apply(replace(spec, flags="O_WRONLY"))
        assert await append_ack(client, "left", b"1st\n", None, first) == (8, True)
        assert (await client.head("left")).offset == 12


async def test_a_damaged_log_refuses_commits_until_its_file_is_gone(serve, tmp_path):
    async with serve() as (_, client):
        await client.apply(*map(JournalSpec, ACKS))
        await commit_acks(client, ACKS, {})
    [file] = (tmp_path / "store/.newsreel/coordinators").glob("transactions-*/*.gz")
    file.unlink()
    file.write_bytes(b"junk")
    async with serve() as (broker, client):
        with pytest.raises(DamagedDataError, match="delete that file"):
            await commit_acks(client, ACKS, {})
        assert (await gauges(broker))['newsreel_failing_journals{reason="coordinator"}'] == 1
        file.unlink()
        await eventually(lambda: not broker.coordinators.failing)
        assert await commit_acks(client, ACKS, {}) == {"left": 8, "right": 8}
