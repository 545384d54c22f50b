"""Every door of a broker and of a consumer, against every kind of bad token."""

import asyncio
import contextlib
import http.client
import json
import os
import subprocess
import sys
import types
import typing
import urllib.parse
import uuid
from pathlib import Path

import grpc
import msgspec
import pytest

import newsreel
from newsreel import Change, Fragment
from newsreel.client.blocking import inner
from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Put
from newsreel.consumer.coordination.keys import keys_through
from newsreel.model.epoch import AppendSnapshot, FilePlan, Handover, Span
from newsreel.model.errors import ForbiddenError, JournalNotFoundError, NewsreelError
from newsreel.model.fragment import Codec
from newsreel.model.groups import Heartbeat, Interest, Progress
from newsreel.model.selector import Selector
from newsreel.model.transactions import Part
from newsreel.testing import ConsumerProcess, wait_until
from newsreel.wire import messages as wire
from newsreel.wire.link import Bearer, Link
from tests.gateway.gazette.stubs import JournalStub, ShardStub, status
from tests.system.security.test_tokens import run

APP = "Vault"
# Requests name this journal, and nothing else of the vault's. No answer may hold the rest.
JOURNAL = f"{APP}_in/part=000"
SECRETS = ("hunter2", f"{APP}_in/part=001", f"{APP}_out")
HANDOVER = Handover("epoch", 9, "", False, 0, 0, AppendSnapshot(), "")

UNAUTHENTICATED, REFUSED, SERVED = "unauthenticated", "refused", "served"


@pytest.fixture(scope="module")
def vault(secured, secrets, tmp_path_factory):
    """A table that was ingested, and is consumed, with no more than the tokens meant for that."""
    folder = tmp_path_factory.mktemp("vault")
    make = ("tokens", "create", "--can", "all", "--auth-keys-file", secrets.auth_keys_file, "--out")
    run(*make, folder / "ingest.token", "--table", f"{APP}_in")
    covered = ("--app", APP, "--table", f"{APP}_out", "--reads", f"{APP}_in")
    run(*make, folder / "consume.token", *covered)
    (folder / "rows.csv").write_text("key,n\n" + "".join(f"hunter2-{n},{n}\n" for n in range(20)))
    ingest = [sys.executable, "-m", "newsreel", "ingest", folder / "rows.csv", f"--table={APP}_in"]
    ingest += ["--key=key", "--partitions=2", f"--broker={secured.url}"]
    ingest += [f"--token-file={folder / 'ingest.token'}", f"--tls-ca-file={secrets.ca_file}"]
    subprocess.run(
        ingest, check=True, timeout=120, stdout=subprocess.DEVNULL, env=plain_environment()
    )
    consumer = ConsumerProcess(
        f"{Path(__file__).parents[2] / 'consumer/apps.py'}:Served",
        folder / "consumer",
        broker=secured.url,
        secrets=secrets,
        args=[f"--token-file={folder / 'consume.token'}", "--lease=1h"],
        env={"APP": APP},
    )
    with consumer, newsreel.connect(secured.url, credentials=secrets.credentials()) as admin:
        wait_until(lambda: len(consumer.query("/debug/stat", shard="*")) == 2, 120)
        counts = consumer.query("/counts", shard="*", after="head", timeout=120)
        assert sum(map(len, counts.values())) == 20
        spec = admin.journal(JOURNAL).spec
        spec = msgspec.structs.replace(spec, labels=spec.labels | {"password": "hunter2"})
        admin.apply(spec)
        admin.flush(JOURNAL)
        yield types.SimpleNamespace(
            broker=secured.url,
            consumer=consumer.url,
            shard=min(counts),
            store=admin.journal(JOURNAL).stores[0],
            secrets=secrets,
            admin=admin,
            folder=folder,
        )
        assert "eyJ" not in consumer.output()


def plain_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("NEWSREEL_")}


def native(message):
    async def exchange(vault, token):
        link = await Link.connect(vault.broker, Bearer(vault.secrets.credentials(token)))
        answers, sent = asyncio.Queue(), message(vault) if callable(message) else message
        with contextlib.closing(link):
            if not isinstance(sent, wire.Call):
                # It has no answer, but a refusal closes the connection before the next call's.
                link.send(sent)
                sent = wire.Authorize(0, token)
            link.start(sent, answers.put_nowait)
            if isinstance(answer := await answers.get(), NewsreelError):
                raise answer
            return bytes(answer.value) if isinstance(answer, wire.Result) else answer

    def knock(vault, token):
        try:
            return SERVED, repr(asyncio.run(exchange(vault, token)))
        except NewsreelError as error:
            text = repr((error, vars(error)))
            if isinstance(error, newsreel.UnauthenticatedError):
                return UNAUTHENTICATED, text
            hidden = isinstance(error, JournalNotFoundError) or JOURNAL + "' is changing" in text
            return REFUSED if hidden or isinstance(error, ForbiddenError) else SERVED, text

    return knock


def request(vault, server, method, target, body=None, **headers):
    address = urllib.parse.urlsplit(getattr(vault, server)).netloc
    context = vault.secrets.credentials("").ssl_context()
    with contextlib.closing(http.client.HTTPSConnection(address, context=context)) as connection:
        connection.request(method, target, body, headers)
        response = connection.getresponse()
        return response.status, f"{response.headers}{response.read().decode()}"


def web(server, line, body=None):
    def knock(vault, token):
        method, target = line.replace("SHARD", urllib.parse.quote(vault.shard)).split()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        data = data.replace("SHARD", vault.shard) if isinstance(data, str) else data
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        code, text = request(vault, server, method, target, data, **headers)
        assert code < 300 or code in (401, 403, 404), text
        refused = code in (403, 404) or "_NOT_FOUND" in text
        return UNAUTHENTICATED if code == 401 else REFUSED if refused else SERVED, text

    return knock


def rpc(server, call):
    def knock(vault, token):
        kind = JournalStub if server == "broker" else ShardStub
        with kind(getattr(vault, server), token, vault.secrets) as stub:
            try:
                answer = call(stub, vault)
                frames = [answer] if hasattr(answer, "DESCRIPTOR") else list(answer)
            except grpc.RpcError as error:
                # Gazette has this one code for a bad token and for a weak one.
                assert error.code() is grpc.StatusCode.UNAUTHENTICATED, error  # noqa: PT017
                weak = "capability" in error.details() or "selector" in error.details()
                return REFUSED if weak else UNAUTHENTICATED, error.details()
        return REFUSED if status(frames[0]).endswith("NOT_FOUND") else SERVED, str(frames)

    return knock


def consumer_keys(operation):
    async def exchange(vault, token):
        credentials = vault.secrets.credentials(token)
        async with JournalClient(vault.broker, credentials=credentials) as client:
            return await operation(keys_through(client))

    def knock(vault, token):
        try:
            return SERVED, repr(asyncio.run(exchange(vault, token)))
        except newsreel.NotAllowedError as error:
            return REFUSED if isinstance(error, ForbiddenError) else UNAUTHENTICATED, str(error)

    return knock


NATIVE_LISTINGS = [wire.ListJournals(0, Selector(), ""), wire.ListDeleted(0, "", "")]
NATIVE_OVERVIEWS = [wire.ListBrokers(0), wire.ViewCluster(0), wire.CheckStores(0, Selector())]
NATIVE_OVERVIEWS += [wire.ListGroups(0, 0, ""), wire.DeleteGroup(0, "absent")]
INTEREST = Interest(1, f"name={JOURNAL}", {JOURNAL: ""})
NATIVE_OTHERS = [
    wire.Apply(0, [msgspec.msgpack.encode(Change(JOURNAL, None))], dry_run=True),
    wire.ChangeTable(0, f"{APP}_in", "pause", ("other", 1)),
    wire.Describe(0, JOURNAL),
    wire.Locate(0, JOURNAL),
    wire.Open(0, JOURNAL),
    wire.Append(0, JOURNAL, 1, 1, 0, 0, b""),
    wire.Read(0, JOURNAL, 0, 1000, False, 1000),
    wire.Stat(0, JOURNAL),
    wire.Seek(0, JOURNAL),
    wire.ListMarks(0, JOURNAL, 0, 1000),
    wire.ReadTimes(0, JOURNAL, 0, 1000),
    wire.Commit(0, [Part(JOURNAL, 0)], b""),
    wire.Recall(0, "key", [JOURNAL]),
    wire.RewindGroup(0, "knock", "request", {JOURNAL: Progress(0)}),
    wire.ListFragments(0, JOURNAL, 0, sign_seconds=60),
    wire.Flush(0, JOURNAL, 0),
    wire.ResetHead(0, JOURNAL),
    wire.Prune(0, JOURNAL, 0, 0, None, True, 0),
    wire.Restore(0, "", Selector(), False, True, ""),
    wire.Shrink(0),
    wire.Suspend(0, f"{APP}_in/part=000", False),
]
REPLICATION = [
    wire.Fence(0, JOURNAL, "epoch"),
    wire.Hand(0, "vault/unused", HANDOVER, FilePlan(0.0, Codec.NONE, "")),
    wire.Fetch(0, JOURNAL, "epoch", 0, 1),
    wire.Confirm(0, "vault/unused", "other"),
    wire.Withdraw("vault/unused", "epoch"),
    wire.Replicate(JOURNAL, "epoch", 0, memoryview(b"")),
    wire.Stored("epoch", Fragment("vault/other", 0, 1)),
    wire.ReportActivity(0),
    wire.CopyTail(0, JOURNAL, Span("epoch", (), 0, 1)),
]
DELETION = [{"delete": JOURNAL, "expect_mod_revision": 1}]

# A token for other journals gets an answer from these, with none of the vault's in it.
LISTINGS = {
    **{f"native {type(one).__name__}": native(one) for one in NATIVE_LISTINGS + NATIVE_OVERVIEWS},
    "native GroupHeartbeat": native(
        lambda _: wire.GroupHeartbeat(
            0, "knock", Heartbeat(member=uuid.uuid4().hex, lease=1, interest=INTEREST)
        )
    ),
    "native Stage": native(wire.Stage(0, 1, b"piece")),
    "native ConsumerKeys": consumer_keys(lambda keys: keys.range("")),
    "gRPC List": rpc("broker", lambda stub, _: stub.List()),
    "JSON list": web("broker", "POST /v1/journals/list", {}),
    "console overview": web("broker", "GET /~console/api/overview"),
    "console failures": web("broker", "GET /~console/api/failures"),
    "console rows": web("broker", "GET /~console/api/rows"),
    "console lag": web("broker", "GET /~console/api/lag"),
    "query of all shards": web("consumer", "GET /counts?shard=*"),
    "gRPC shard List": rpc("consumer", lambda stub, _: stub.List()),
    "JSON shard list": web("consumer", "POST /v1/shards/list", {}),
}
DOORS = LISTINGS | {
    **{f"native {type(one).__name__}": native(one) for one in NATIVE_OTHERS + REPLICATION},
    "native CheckStore": native(lambda vault: wire.CheckStore(0, vault.store)),
    "native ConsumerKeys, writing": consumer_keys(
        lambda keys: keys.transact({f"{APP}/absent": 1}, [Put(f"{APP}/absent", b"")])
    ),
    "HTTP GET": web("broker", f"GET /{JOURNAL}"),
    "HTTP HEAD": web("broker", f"HEAD /{JOURNAL}"),
    "HTTP PUT": web("broker", f"PUT /{JOURNAL}", b""),
    "HTTP table GET": web("broker", f"GET /~tables/{APP}_in"),
    "HTTP table POST": web("broker", f"POST /~tables/{APP}_in", []),
    "JSON read": web("broker", "POST /v1/journals/read", {"journal": JOURNAL}),
    "gRPC Apply": rpc("broker", lambda stub, _: stub.Apply(changes=DELETION)),
    "gRPC Read": rpc("broker", lambda stub, _: stub.Read(journal=JOURNAL)),
    "gRPC Append": rpc("broker", lambda stub, _: stub.append(JOURNAL)),
    "gRPC ListFragments, signed": rpc(
        "broker", lambda stub, _: stub.ListFragments(journal=JOURNAL, signatureTTL={"seconds": 60})
    ),
    "gRPC FragmentStoreHealth": rpc(
        "broker", lambda stub, vault: stub.FragmentStoreHealth(fragment_store=vault.store)
    ),
    "console journal": web("broker", f"GET /~console/api/journal?name={JOURNAL}"),
    "console fragments": web("broker", f"GET /~console/api/fragments?name={JOURNAL}"),
    "console line": web("broker", f"GET /~console/api/line?name={JOURNAL}"),
    "console table": web("broker", f"GET /~console/api/table?name={APP}_in"),
    "console records": web("broker", f"GET /~console/api/records?name={APP}_in"),
    "console record": web("broker", f"GET /~console/api/record?name={APP}_in/part=000&number=0"),
    "console tail": web("broker", f"GET /~console/api/tail?name={JOURNAL}"),
    "metrics": web("broker", "GET /debug/metrics"),
    "query": web("consumer", "GET /counts?shard=SHARD"),
    "query by key": web("consumer", "GET /counts/hunter2-1"),
    "query of progress": web("consumer", "GET /debug/stat?shard=SHARD"),
    "consumer metrics": web("consumer", "GET /debug/metrics"),
    "JSON shard stat": web("consumer", "POST /v1/shards/stat", {"shard": "SHARD"}),
    "gRPC shard Stat": rpc("consumer", lambda stub, vault: stub.Stat(shard=vault.shard)),
    "gRPC shard GetHints": rpc("consumer", lambda stub, vault: stub.GetHints(shard=vault.shard)),
    "gRPC shard Apply": rpc(
        "consumer",
        lambda stub, vault: stub.Apply(changes=[{"delete": vault.shard, "expect_mod_revision": 1}]),
    ),
    "gRPC shard Unassign": rpc(
        "consumer", lambda stub, vault: stub.Unassign(shards=[vault.shard], dry_run=True)
    ),
}


@pytest.mark.parametrize("door", DOORS)
def test_a_door_serves_a_good_token_and_no_other(vault, secrets, door):
    knock, for_peers = DOORS[door], door in {f"native {type(one).__name__}" for one in REPLICATION}
    tokens = {
        "none": ("", UNAUTHENTICATED),
        "expired": (secrets.token("all,replicate", seconds=-2), UNAUTHENTICATED),
        "forged": (secrets.forged_token(), UNAUTHENTICATED),
        "too weak": (secrets.token("all" if for_peers else "replicate"), REFUSED),
        "too narrow": (
            secrets.token("all,replicate", "prefix=elsewhere/"),
            SERVED if door in LISTINGS else REFUSED,
        ),
    }
    assert knock(vault, secrets.token("all,replicate"))[0] == SERVED
    for kind, (token, expected) in tokens.items():
        outcome, text = knock(vault, token)
        assert outcome == expected, f"{kind}: {text}"
        hidden = (*SECRETS, JOURNAL, vault.shard) if door in LISTINGS else SECRETS
        assert not [secret for secret in (*hidden, token or "\0") if secret in text], kind


def test_the_table_has_every_native_message_and_every_grpc_method():
    unjudged = {wire.Ping, wire.Cancel, wire.Credit, wire.Authorize, wire.Narrow}
    names = [f"native {kind.__name__}" for kind in set(typing.get_args(wire.ToBroker)) - unjudged]
    names += [f"gRPC {name}" for name in JournalStub.service.methods_by_name]
    names += [f"gRPC shard {name}" for name in ShardStub.service.methods_by_name]
    assert not set(names) - {door.partition(",")[0] for door in DOORS}


async def test_an_applications_token_cannot_end_a_lease_of_anothers(vault, secrets):
    token = secrets.token("all", "prefix=recovery/Other/")
    async with JournalClient(vault.broker, credentials=secrets.credentials(token)) as client:
        theirs = await asyncio.to_thread(
            inner(vault.admin).thread.run, keys_through(inner(vault.admin).aio).range(APP)
        )
        keys = keys_through(client)
        with pytest.raises(ForbiddenError, match="lease"):
            await keys.revoke(next(entry.lease for entry in theirs.changed if entry.lease))
        own = await keys.grant(60)
        assert await keys.transact({}, [Put("Other/key", b"", own)])
        await keys.revoke(own)
        assert not (await keys.range("")).changed


@pytest.mark.parametrize("server", ["broker", "consumer"])
def test_a_page_of_another_origin_is_refused_even_with_a_token(vault, secrets, server):
    headers = {"Authorization": f"Bearer {secrets.token()}"}
    own, target = getattr(vault, server), "/debug/metrics"
    assert request(vault, server, "GET", target, Origin=own, **headers)[0] == 200
    for origin in ("https://example.invalid", "null", own.replace("https", "http"), f"{own}0"):
        assert request(vault, server, "GET", target, Origin=origin, **headers)[0] == 403
