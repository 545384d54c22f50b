import asyncio
from unittest.mock import AsyncMock

import pytest

from newsreel.cluster.keyspace.etcd.errors import EtcdRefusedError
from newsreel.model.errors import InvalidInputError, UnavailableError
from newsreel.server import tasks

SLOW = UnavailableError("cannot reach etcd (timed out connecting).")


async def test_a_start_waits_for_etcd_and_says_so_once(caplog):
    step = AsyncMock(side_effect=[SLOW, SLOW, "keyspace"])
    assert await tasks.retry_while_unavailable(step, asyncio.Event()) == "keyspace"
    [warning] = caplog.messages
    assert warning.startswith("Waiting")
    assert warning.endswith(str(SLOW))


@pytest.mark.parametrize("error", [EtcdRefusedError("password"), InvalidInputError("cluster")])
async def test_what_waiting_cannot_mend_ends_it_at_once(error):
    with pytest.raises(type(error)):
        await tasks.retry_while_unavailable(
            AsyncMock(side_effect=[error, "keyspace"]), asyncio.Event()
        )


async def test_a_signal_and_the_limit_each_end_the_wait(monkeypatch):
    stop = asyncio.Event()
    stop.set()
    with pytest.raises(UnavailableError):
        await tasks.retry_while_unavailable(AsyncMock(side_effect=[SLOW, "keyspace"]), stop)
    monkeypatch.setattr(tasks, "START_TIMEOUT_SECONDS", -1)
    with pytest.raises(UnavailableError):
        await tasks.retry_while_unavailable(
            AsyncMock(side_effect=[SLOW, "keyspace"]), asyncio.Event()
        )
