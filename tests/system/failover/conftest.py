import asyncio

import pytest

from newsreel.client.journals import JournalClient
from newsreel.testing import eventually


@pytest.fixture
def cluster(newsreel_cluster):
    yield newsreel_cluster
    for log in newsreel_cluster.folder.glob("broker-*.log"):
        assert "Traceback" not in log.read_text()


@pytest.fixture
async def client(cluster):
    async with JournalClient(cluster.url, timeout=60) as client:
        yield client


@pytest.fixture
def replicas(cluster, client):
    """The processes that a journal is assigned to, primary first, once there are enough."""

    async def find(name, count=3):
        async def route():
            found = (await client.journal(name)).route
            return found if len(found) == count else None

        return [cluster.broker(member) for member in await eventually(route)]

    return find


@pytest.fixture
def at_once():
    """Runs blocking calls on processes together, while the test's clients keep going."""

    def run(*calls):
        return asyncio.gather(*(asyncio.to_thread(call) for call in calls))

    return run
