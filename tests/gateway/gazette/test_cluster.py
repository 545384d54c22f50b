"""Routes, tokens and shards, on one secured cluster."""

import base64
import contextlib
import http.client
import json
import time
import urllib.parse

import grpc
import jwt
import pytest
from msgspec.structs import replace

import newsreel
from newsreel.client.blocking import inner
from newsreel.consumer.coordination.catalog import list_shards
from newsreel.consumer.coordination.keys import keys_through
from newsreel.gateway.gazette.messages import enum_name
from newsreel.testing import Cluster, wait_until
from newsreel.testing.consumer import ConsumerProcess
from newsreel.testing.security import Secrets
from tests.gateway.gazette.commands import APPLICATION
from tests.gateway.gazette.stubs import JournalStub, ShardStub, labels, named, status

SOURCES = ["tally/one", "tally/two"]
# No process fails here, so none should lose its place to a stall.
LONG_LEASE = "--lease=1h"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gazette")
    with Cluster(folder, secrets=Secrets(folder / "secrets"), args=[LONG_LEASE]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with newsreel.connect(cluster.url, credentials=cluster.secrets.credentials()) as client:
        yield client


@pytest.fixture
def connect(cluster):
    with contextlib.ExitStack() as stack:

        def connect(url=cluster.brokers[0].url, token=None, kind=JournalStub):
            token = cluster.secrets.token() if token is None else token
            return stack.enter_context(kind(url, token, cluster.secrets))

        yield connect


@pytest.fixture(scope="module")
def consumers(cluster, client):
    client.apply(*(newsreel.JournalSpec(name, labels={"app": "tally"}) for name in SOURCES))
    processes = [
        ConsumerProcess(
            APPLICATION,
            cluster.folder / id,
            broker=cluster.url,
            id=id,
            secrets=cluster.secrets,
            args=[LONG_LEASE],
        ).start(wait=False)
        for id in ("a", "second")
    ]
    with processes[0], processes[1]:
        ready = [process.wait_ready() for process in processes]

        def is_settled():
            """The first process leads both shards until it has handed one over."""
            shards = inner(client).call(lambda aio: list_shards(keys_through(aio)))
            roles = [[one.role for one in shard.replicas] for shard in shards]
            steady = roles == [["primary", "standby"]] * 2
            return steady and len({shard.replicas[0].member.id for shard in shards}) == 2

        wait_until(is_settled, 120)
        yield ready


def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        list(answer) if isinstance(answer := call(), grpc.Call) else None
    return raised.value.code().name


def post(cluster, url, path, fields, token):
    context = cluster.secrets.credentials().ssl_context()
    connection = http.client.HTTPSConnection(urllib.parse.urlsplit(url).netloc, context=context)
    with contextlib.closing(connection):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("POST", path, json.dumps(fields), headers)
        response = connection.getresponse()
        return response.status, json.loads(response.readline())


def test_every_broker_serves_a_journal_and_names_its_route(cluster, client, connect, name):
    client.apply(newsreel.JournalSpec(name, replication=2))
    client.append(name, b"x")
    primary, follower = client.journal(name).route
    [other] = {broker.id for broker in cluster.brokers} - {primary, follower}
    revision = connect().Apply().header.etcd.revision
    for id, reads, appends in [
        (primary, "OK", "OK"),
        (follower, "OK", "NOT_JOURNAL_PRIMARY_BROKER"),
        (other, "NOT_JOURNAL_BROKER", "NOT_JOURNAL_PRIMARY_BROKER"),
    ]:
        stub = connect(cluster.broker(id).url)
        direct = {"do_not_proxy": True, "min_etcd_revision": revision}
        [read] = stub.Read(journal=name, metadata_only=True, **direct)
        appended = stub.append(name, **direct)
        listed = stub.ListFragments(journal=name, do_not_proxy=True)
        assert [status(one) for one in (read, listed, appended)] == [reads, reads, appends]
        for route in (read.header.route, appended.header.route, stub.listed(name).route):
            ids = [member.suffix for member in route.members]
            assert (ids, ids[route.primary]) == (sorted([primary, follower]), primary)
            assert route.endpoints == [cluster.broker(one).url for one in ids]
        assert read.header.process_id.suffix == id
        end = stub.append(name, b"y").commit.end
        assert len(stub.content(name, header=read.header)) == end
    assert refusal(lambda: stub.Read(journal=name, header={"etcd": {"cluster_id": 2}})) == "UNKNOWN"


def test_each_call_needs_its_capability_and_no_other(cluster, client, connect, consumers, name):
    secrets, shard, store = cluster.secrets, SOURCES[0], f"{cluster.store.as_uri()}/"
    client.apply(newsreel.JournalSpec(name))
    brokers = [
        ("list", lambda stub: list(stub.List())),
        ("apply", lambda stub: stub.upsert({"name": name, "max_append_rate": 1 << 30}, -1)),
        ("append", lambda stub: stub.append(name, b"x")),
        ("append", lambda stub: stub.append(name, suspend="SUSPEND_NOW")),
        ("read", lambda stub: stub.content(name)),
        ("read", lambda stub: stub.ListFragments(journal=name)),
        ("read", lambda stub: stub.FragmentStoreHealth(fragment_store=store)),
    ]
    shards = [
        ("list", lambda stub: stub.List()),
        ("apply", lambda stub: stub.Apply()),
        ("apply", lambda stub: stub.Unassign(shards=[shard], dry_run=True)),
        ("read", lambda stub: stub.Stat(shard=shard)),
        ("read", lambda stub: stub.GetHints(shard=shard)),
    ]
    doors = [(connect(), brokers), (connect(consumers[0].url, kind=ShardStub), shards)]
    for stub, calls in doors:
        for need, call in calls:
            others = ",".join({"list", "apply", "read", "append"} - {need})
            for stub.token in ("", secrets.token(seconds=-60), secrets.forged_token()):
                assert refusal(lambda: call(stub)) == "UNAUTHENTICATED"  # noqa: B023
            stub.token = secrets.token(others)
            assert refusal(lambda: call(stub)) == "UNAUTHENTICATED"  # noqa: B023
            stub.token = secrets.token(need)
            call(stub)
    assert client.head(name).offset == 1
    for url, path in [
        *((cluster.brokers[0].url, f"/v1/journals/{one}") for one in ("list", "read")),
        *((consumers[0].url, f"/v1/shards/{one}") for one in ("list", "stat")),
    ]:
        tokens = ("", secrets.token(seconds=-60), secrets.forged_token(), secrets.token("append"))
        assert [post(cluster, url, path, {}, token)[0] for token in tokens] == [401, 401, 401, 403]


def test_a_narrow_token_sees_nothing_else(cluster, client, connect, name):
    other = f"{name}-other"
    client.apply(newsreel.JournalSpec(name), newsreel.JournalSpec(other))
    stub = connect(token=cluster.secrets.token("all", f"name={name}"))
    assert [one.spec.name for frame in stub.List() for one in frame.journals] == [name]
    answers = [stub.append(other), *stub.Read(journal=other), stub.ListFragments(journal=other)]
    assert {(status(one), len(one.header.route.members)) for one in answers} == {
        ("JOURNAL_NOT_FOUND", 0)
    }
    for target in (other, f"{name}-absent"):
        for change in ({"upsert": {"name": target}}, {"delete": target}):
            changes = [change | {"expect_mod_revision": -1}]
            assert refusal(lambda: stub.Apply(changes=changes)) == "UNAUTHENTICATED"  # noqa: B023
    assert status(stub.append(name, b"x")) == "OK"


def test_gazctl_signs_a_prefix_as_it_was_typed(cluster, client, connect, name):
    client.apply(newsreel.JournalSpec(name))
    selector = {"include": labels(prefix=name.removesuffix("part=000"))}
    claims = {"cap": 2, "sel": selector, "exp": int(time.time()) + 600}
    stub = connect(token=jwt.encode(claims, base64.b64decode(cluster.secrets.key)))
    assert [one.spec.name for frame in stub.List() for one in frame.journals] == [name]


def test_endless_streams_end_cleanly_with_their_token(cluster, client, connect, name):
    client.apply(newsreel.JournalSpec(name))
    client.append(name, b"x")

    def ended_cleanly():
        stub = connect(token=cluster.secrets.token(seconds=2))
        streams = stub.Read(journal=name, block=True), stub.List(selector=named(name), watch=True)
        # On a busy machine the token may lapse before they begin.
        with contextlib.suppress(grpc.RpcError):
            return [len(list(stream)) for stream in streams] == [2, 2]

    wait_until(ended_cleanly)


def codes(stub):
    return [sorted(enum_name(one, "code") for one in shard.status) for shard in stub.List().shards]


def test_shards_are_listed_and_statted_at_any_process(cluster, client, connect, consumers):
    stubs = [connect(process.url, kind=ShardStub) for process in consumers]
    wait_until(lambda: codes(stubs[0]) == [["PRIMARY", "STANDBY"]] * 2)
    [shard] = stubs[1].List(selector={"include": labels(id=SOURCES[0])}).shards
    assert [member.suffix for member in shard.route.members] == ["newsreel/a", "second"]
    assert shard.route.endpoints == [process.url for process in consumers]
    assert enum_name(shard.status[shard.route.primary], "code") == "PRIMARY"
    assert shard.spec.max_txn_duration.ToNanoseconds() > 0
    for stub in stubs:
        end = client.append(SOURCES[0], b'{"amount": 1}\n').end
        stat = stub.Stat(shard=SOURCES[0], read_through={SOURCES[0]: end, "not/read": 99})
        assert (status(stat), stat.read_through) == ("OK", {SOURCES[0]: end})
        assert stat.header.route.primary >= 0
    assert (
        status(stub.Stat(shard="absent")) == status(stub.GetHints(shard="ab")) == "SHARD_NOT_FOUND"
    )
    assert not stub.GetHints(shard=SOURCES[0]).primary_hints.HasField("hints")
    fields, token = {"shard": SOURCES[0]}, cluster.secrets.token()
    _, answer = post(cluster, consumers[0].url, "/v1/shards/stat", fields, token)
    assert answer["readThrough"] == {SOURCES[0]: str(end)}

    narrow = connect(consumers[0].url, cluster.secrets.token("all", "id=tally/one"), ShardStub)
    assert [one.spec.id for one in narrow.List().shards] == SOURCES[:1]
    assert status(narrow.Stat(shard=SOURCES[1])) == "SHARD_NOT_FOUND"
    assert refusal(lambda: narrow.Unassign(shards=SOURCES)) == "UNAUTHENTICATED"
    shard.spec.sources.add(journal="tally/unseen")
    widened = [{"upsert": shard.spec, "expect_mod_revision": -1}]
    assert refusal(lambda: narrow.Apply(changes=widened)) == "UNAUTHENTICATED"


def test_shards_are_changed_and_fail_in_sight(client, connect, consumers):
    def our_spec():
        return inner(client).call(lambda aio: list_shards(keys_through(aio)))[1].spec

    stub = connect(consumers[0].url, kind=ShardStub)
    wait_until(lambda: codes(stub) == [["PRIMARY", "STANDBY"]] * 2)
    before, shard = our_spec(), stub.List().shards[1]
    shard.spec.hot_standbys = 0
    changes = [{"upsert": shard.spec, "expect_mod_revision": shard.mod_revision}]
    assert [status(stub.Apply(changes=changes)) for _ in "12"] == ["OK", "ETCD_TRANSACTION_FAILED"]
    assert our_spec() == replace(before, hot_standbys=0)
    changes[0]["primary_hints"] = {}
    assert refusal(lambda: stub.Apply(changes=changes)) == "UNKNOWN"

    client.append(SOURCES[1], b'{"no amount": 1}\n')
    [error] = wait_until(lambda: [e for one in stub.List().shards[1].status for e in one.errors])
    assert "KeyError" in error
    assert stub.Unassign(shards=SOURCES, dry_run=True).shards == SOURCES
    assert stub.Unassign(shards=SOURCES, only_failed=True).shards == SOURCES[1:]
