import asyncio
import contextlib
import uuid

import pytest

from newsreel.cluster.keyspace.etcd.client import EtcdConfig, EtcdKeyspace
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.keyspace.served import RemoteKeyspace, serve_consumer_keys
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.cluster.membership import Member, Membership
from newsreel.testing import EtcdProcess


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    with EtcdProcess(tmp_path_factory.mktemp("shared") / "etcd") as etcd:
        yield etcd


@pytest.fixture
async def open_etcd():
    """Opens keyspaces, and closes them after the test."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_keyspace(*urls, **options):
            keyspace = await EtcdKeyspace.open(EtcdConfig(urls, **options))
            stack.push_async_callback(keyspace.close)
            return keyspace

        yield open_keyspace


@pytest.fixture
async def sqlite_keyspace(tmp_path):
    keyspace = await SqliteKeyspace.open(tmp_path / "keyspace.db")
    yield keyspace
    await keyspace.close()


@pytest.fixture
async def served_keyspace(sqlite_keyspace):
    """What a consumer gets from a broker, less the connection."""
    mirror = Mirror(sqlite_keyspace)
    running = asyncio.create_task(mirror.run())
    await mirror.ready()
    yield RemoteKeyspace(lambda request, writes, _: serve_consumer_keys(mirror, request, writes))
    running.cancel()


@pytest.fixture(params=["sqlite", "etcd", "served"])
async def keyspace(request, sqlite_keyspace, open_etcd, served_keyspace):
    if request.param == "sqlite":
        return sqlite_keyspace
    if request.param == "served":
        return served_keyspace
    return await open_etcd(request.getfixturevalue("shared_etcd").url, prefix=f"/{uuid.uuid4()}")


@pytest.fixture
async def spawn(sqlite_keyspace, open_etcd, served_keyspace):
    """Runs coroutines until the test ends, and stops them before their keyspaces close."""
    tasks = []

    def start(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert [outcome for outcome in outcomes if isinstance(outcome, Exception)] == []


@pytest.fixture
def new_member():
    """Makes a member that has not joined yet, with a mirror that is not running yet."""

    def make(keyspace, id, *, zone="a", folder=None, ttl_seconds=30):
        mirror = Mirror(keyspace)
        member = Member(id, zone, f"host-{id}", f"http://{id}", folder or id, uuid.uuid4().hex)
        return mirror, Membership(mirror, "brokers", member, ttl_seconds)

    return make
