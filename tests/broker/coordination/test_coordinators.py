import asyncio
import contextlib
import shutil

import pytest

from newsreel.broker import broker as brokers
from newsreel.broker.coordination import machine as lines
from newsreel.broker.coordination import term
from newsreel.client.journals import JournalClient, deleted_journals, erase_deleted
from newsreel.model.coordination import log_for
from newsreel.model.errors import InvalidInputError, NewerFormatError, UnavailableError
from newsreel.model.spec import JournalSpec
from newsreel.testing import eventually
from tests.broker.coordination.tally import TALLY, Add, Tally
from tests.harness.simulation.world import run_script

LOG = log_for("tally", "owed")


@pytest.fixture(autouse=True)
def _tally(monkeypatch):
    monkeypatch.setattr(brokers, "COORDINATORS", (TALLY,))


async def add(broker, name, amount=1):
    return await (await broker.coordinators.at(TALLY, LOG)).add(name, amount)


async def test_a_log_is_made_at_first_use_and_is_hidden_from_users(serve, tmp_path):
    async with serve() as (broker, client):
        assert not broker.context.epochs
        assert sorted(await asyncio.gather(*(add(broker, "a") for _ in range(3)))) == [1, 2, 3]
        assert await client.journals() == await deleted_journals(client, "") == []
        assert [(one.primaries, one.replicas) for one in await client.brokers()] == [(0, 0)]
        for request in (
            client.append(LOG, b"x\n"),
            client.apply(JournalSpec(LOG)),
            client.delete(LOG),
            client.prune(LOG, end=9),
            client.journal(LOG),
        ):
            with pytest.raises(InvalidInputError, match="stores reserve"):
                await request
        with pytest.raises(InvalidInputError, match="stores reserve"):
            await erase_deleted(client, LOG)
    async with JournalClient((tmp_path / "store").as_uri()) as bucket:
        assert await bucket.journals() == []


async def test_state_outlasts_pruning_a_restart_and_a_restore(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(term, "SNAPSHOT_BYTES", 500)
    async with serve() as (broker, client):
        await client.apply(JournalSpec("rides"))

        async def add_until_pruned():
            await asyncio.gather(*(add(broker, "a") for _ in range(20)))
            broker.coordinators.tick()
            return broker.context.record(LOG).gaps

        await eventually(add_until_pruned)
        total = await add(broker, "a")
    async with serve() as (broker, client):
        assert await add(broker, "a") == total + 1
    shutil.rmtree(tmp_path / "data")
    async with serve() as (broker, client):
        assert [one.name for one in await client.restore()] == ["rides"]
        assert broker.context.record(LOG).number
        assert await add(broker, "a") == total + 2
    shutil.rmtree(tmp_path / "data")
    async with serve() as (broker, client):
        assert await add(broker, "a") == total + 3


@pytest.mark.parametrize("owed", [0, 1])
def test_a_successor_takes_over_unasked_and_a_closed_log_opens_only_for_duties(owed):
    seen = []

    def tallies(world):
        offices = (m.broker.coordinators._offices.get(LOG) for m in world.machines if m.broker)
        return [one.term.machine.sums for one in offices if one and one.term]

    async def script(world):
        await world.start_brokers()
        leader = None
        while leader is None:
            for machine in world.machines:
                with contextlib.suppress(UnavailableError):
                    await world.ask(machine, lambda m=machine: add(m.broker, "owed", owed))
                    leader = machine
                    break
        leader.stays_down = True
        leader.process.kill()
        leader.broker = None
        await asyncio.sleep(5)
        seen.append(tallies(world))
        for machine in world.machines:
            machine.stays_down = True
            machine.stop()
        await asyncio.sleep(5)
        for machine in world.machines:
            machine.stays_down = False
            machine.start()
        await asyncio.sleep(1000)
        seen.append(tallies(world))

    run_script(script, 1, brokers=3)
    assert seen == [[{"owed": owed}], [{"owed": 1}] if owed else []]


def test_a_snapshot_counts_only_if_it_was_finished():
    tally = Tally()
    tally.apply(Add("a", 5))
    snapshot, more = list(lines.snapshot_lines(tally)), lines.entry_line(Add("a", 1))

    def replayed(*log):
        replay = lines.Replay(LOG)
        for line in log:
            replay.add(line)
        return [bytes(entry) for entry in replay.entries]

    assert replayed(more, *snapshot, more) == [b'["a",5]', b'["a",1]']
    assert replayed(more, *snapshot[:-1], lines.TERM_LINE, more) == [b'["a",1]'] * 2
    with pytest.raises(NewerFormatError):
        replayed(more.replace(b'"version":1', b'"version":2'))
