import asyncio
import contextlib

import pytest

from newsreel.broker import broker as brokers
from newsreel.client.journals import JournalClient
from newsreel.server import broker as server
from newsreel.server.config import BrokerConfig


@pytest.fixture
def serve(tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(server, "Broker", lambda *a: made.append(brokers.Broker(*a)) or made[-1])
    # It would change the whole process.
    monkeypatch.setattr(server.StorePolicy, "confine_folders", lambda _: None)
    (tmp_path / "store").mkdir()

    @contextlib.asynccontextmanager
    async def serving(**options):
        store = (tmp_path / "store").as_uri()
        config = BrokerConfig(listen="127.0.0.1:0", data=tmp_path / "data", store=store, **options)
        stop, ready = asyncio.Event(), asyncio.get_running_loop().create_future()
        task = asyncio.create_task(server.run_broker(config, stop, ready.set_result))
        try:
            await asyncio.wait([task, ready], return_when=asyncio.FIRST_COMPLETED)
            async with JournalClient(ready.result()) as client:
                yield made[-1], client
        finally:
            stop.set()
            await task

    return serving
