"""What only etcd can do to a keyspace: be shared, restart, hang, forget, and ask who is there."""

import asyncio
import contextlib
import subprocess

import aiohttp
import msgspec
import pytest

from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.cluster.keyspace.etcd.client import EtcdConfig
from newsreel.cluster.keyspace.etcd.errors import EtcdRefusedError
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.model import envelope
from newsreel.model.errors import DiskError, InvalidInputError, UnavailableError
from newsreel.testing import EtcdProcess, eventually, free_port


def put(key, value):
    return Put(key, envelope.encode(value))


async def administer(etcd, path, **request):
    async with aiohttp.request(
        "POST", f"{etcd.url}/v3/{path}", data=msgspec.json.encode(request)
    ) as response:
        assert response.status == 200, await response.text()


@pytest.fixture
def follow(spawn):
    """Mirrors a keyspace of numbers. Returns the mirror, and a function that gives them all."""

    async def start(keyspace):
        mirror = Mirror(keyspace)
        table = mirror.key_range("", int)
        spawn(mirror.run())
        await mirror.ready()
        return mirror, lambda: {name: row.value for name, row in table.items()}

    return start


class Relay:
    """A TCP relay whose connections can go dead without being closed, as behind a NAT."""

    def __init__(self, etcd):
        self._port = int(etcd.url.rpartition(":")[2])
        self._writers = []
        self._dead = set()
        self.drop_replies = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1")
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def go_silent(self):
        self._dead.update(self._writers)

    async def _serve(self, client_in, client_out):
        etcd_in, etcd_out = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [client_out, etcd_out]
        await asyncio.gather(self._pipe(client_in, etcd_out), self._pipe(etcd_in, client_out, True))

    async def _pipe(self, reader, writer, replies=False):
        with contextlib.suppress(ConnectionError):
            while (data := await reader.read(1 << 16)) and not (replies and self.drop_replies):
                if writer not in self._dead:
                    writer.write(data)
        if writer not in self._dead:
            writer.close()


async def test_clusters_that_share_an_etcd_see_only_their_own_keys(shared_etcd, open_etcd, follow):
    ours = await open_etcd(shared_etcd.url, prefix="/a")
    theirs = await open_etcd(shared_etcd.url, prefix="/ab")
    mirror, numbers = await follow(ours)
    await ours.transact({}, [put("mine", 1)])
    foreign = await theirs.transact({}, [put("other", 2)])
    await mirror.catch_up()
    assert mirror.revision >= foreign
    await theirs.transact({}, [put("other", 3)])
    await mirror.reach(await ours.transact({}, [Delete("absent")]))
    assert numbers() == {"mine": 1}
    assert [entry.key for entry in (await ours.range("")).changed] == ["mine"]


async def test_a_watch_outlasts_a_restart_a_compaction_and_a_wipe(newsreel_etcd, open_etcd, follow):
    keyspace = await open_etcd(newsreel_etcd.url)
    mirror, numbers = await follow(keyspace)
    for number in range(20):
        await mirror.reach(await keyspace.transact({}, [put("a", number), put("b", number)]))

    newsreel_etcd.kill()
    with pytest.raises(UnavailableError, match=f"{newsreel_etcd.url} .connection refused"):
        await mirror.catch_up()
    assert numbers() == {"a": 19, "b": 19}
    newsreel_etcd.start()
    await keyspace.transact({}, [Delete("a")])
    revision = await keyspace.transact({}, [put("b", 20)])
    await administer(newsreel_etcd, "kv/compaction", revision=revision)
    await mirror.catch_up()
    assert numbers() == {"b": 20}

    await asyncio.to_thread(newsreel_etcd.wipe)
    await keyspace.transact({}, [put("c", 1)])
    await mirror.catch_up()
    assert numbers() == {"c": 1}
    assert mirror.revision < revision


async def test_a_watch_on_a_silently_dead_connection_is_replaced(shared_etcd, open_etcd, follow):
    writer = await open_etcd(shared_etcd.url, prefix="/silent")
    async with Relay(shared_etcd) as relay:
        _, numbers = await follow(await open_etcd(relay.url, prefix="/silent"))
        relay.go_silent()
        await writer.transact({}, [put("a", 1)])
        await eventually(lambda: numbers() == {"a": 1})


async def test_a_transaction_whose_reply_is_lost_is_not_sent_again(
    shared_etcd, open_etcd, monkeypatch
):
    # Or a slow first answer would make it prefer the endpoint that loses nothing.
    monkeypatch.setattr("newsreel.cluster.keyspace.etcd.gateway._HEDGE_SECONDS", 60)
    async with Relay(shared_etcd) as relay:
        keyspace = await open_etcd(relay.url, shared_etcd.url, prefix="/once")
        relay.drop_replies = True
        # A second try would report a failed expectation, for a transaction that did apply.
        with pytest.raises(UnavailableError):
            await keyspace.transact({"a": 0}, [put("a", 1)])
        entry = await keyspace.get("a")
    assert entry.revision == entry.create_revision


async def test_calls_and_watches_leave_a_paused_member_and_a_dead_one(tmp_path, open_etcd, follow):
    async def write(number):
        with contextlib.suppress(UnavailableError):
            return await keyspace.renew(lease) and await keyspace.transact({}, [put("a", number)])

    members = EtcdProcess.ensemble(tmp_path)
    with contextlib.ExitStack() as stack:
        for member in members:
            stack.enter_context(member.start(wait=False))
        urls = [member.wait_ready().url for member in members]
        keyspace = await open_etcd(f"127.0.0.1:{free_port()}", *urls, timeout_seconds=2)
        _, numbers = await follow(keyspace)
        lease = await keyspace.grant(30)

        members[0].pause()
        await eventually(lambda: write(1))
        await eventually(lambda: numbers() == {"a": 1})
        members[0].resume()
        members[1].kill()
        await eventually(lambda: write(2))
        await eventually(lambda: numbers() == {"a": 2})


async def test_an_etcd_that_hangs_or_is_absent_is_named(newsreel_etcd, open_etcd):
    absent = f"http://127.0.0.1:{free_port()}"
    newsreel_etcd.pause()
    with pytest.raises(UnavailableError, match="--etcd names") as caught:
        await open_etcd(absent, newsreel_etcd.url, timeout_seconds=0.3)
    assert f"{absent} (connection refused)" in str(caught.value)
    assert f"{newsreel_etcd.url} (no answer in 0.3 s)" in str(caught.value)


async def test_an_etcd_without_its_gateway_is_named(tmp_path, open_etcd):
    with (
        EtcdProcess(tmp_path / "etcd", args=["--enable-grpc-gateway=false"]) as etcd,
        pytest.raises(UnavailableError, match="enable-grpc-gateway"),
    ):
        await open_etcd(etcd.url, timeout_seconds=2)


async def test_a_full_etcd_refuses_writes_and_serves_reads(tmp_path, open_etcd):
    with EtcdProcess(tmp_path / "etcd", args=["--quota-backend-bytes=500000"]) as etcd:
        keyspace = await open_etcd(etcd.url)
        await keyspace.transact({}, [Put("a", b"1")])
        with pytest.raises(DiskError, match="defragment"):
            await keyspace.transact({}, [Put("b", bytes(900_000))])
        assert (await keyspace.get("a")).value == b"1"


async def test_passwords_and_tokens_that_expire(tmp_path, open_etcd, follow):
    with EtcdProcess(tmp_path / "etcd", args=["--bcrypt-cost=4"]) as etcd:
        login = {"user": "broker", "password": "pässword"}
        early = await open_etcd(etcd.url, **login)
        for user in ("root", "broker"):
            await administer(etcd, "auth/user/add", name=user, password=login["password"])
            await administer(etcd, "auth/role/add", name=user)
            await administer(etcd, "auth/user/grant", user=user, role=user)
        permission = {"permType": "READWRITE", "key": b"/newsreel/", "range_end": b"/newsreel0"}
        await administer(etcd, "auth/role/grant", name="broker", perm=permission)
        await administer(etcd, "auth/enable")

        with pytest.raises(EtcdRefusedError, match="--etcd-user"):
            await open_etcd(etcd.url)
        with pytest.raises(EtcdRefusedError, match="name and password"):
            await open_etcd(etcd.url, user="broker", password="wrong")
        with pytest.raises(EtcdRefusedError, match="readwrite"):
            await open_etcd(etcd.url, prefix="/other/", **login)

        _, numbers = await follow(await open_etcd(etcd.url, **login))
        await early.transact({}, [put("a", 1)])
        await eventually(lambda: numbers() == {"a": 1})
        # Tokens of another kind make every earlier one invalid, without waiting for an expiry.
        (tmp_path / "secret").write_text("a throw-away key")
        etcd.args.append(f"--auth-token=jwt,priv-key={tmp_path / 'secret'},sign-method=HS256")
        await asyncio.to_thread(etcd.restart)
        await early.transact({}, [put("a", 2)])
        await eventually(lambda: numbers() == {"a": 2})


def make_certificate(folder, name, *options):
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    files = ["-out", certificate, "-keyout", key, "-subj", f"/O={name}"]
    subprocess.run([*request.split(), *files, *options], check=True, capture_output=True)
    return certificate, key


def issue_certificates(folder):
    """A new authority, with etcd's and a broker's certificates, in place of any before."""
    ca, ca_key = make_certificate(folder, "ca", "-addext", "keyUsage=keyCertSign")
    signed = ["-CA", ca, "-CAkey", ca_key, "-addext", "basicConstraints=CA:FALSE"]
    server = make_certificate(folder, "etcd", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    args = [f"--cert-file={server[0]}", f"--key-file={server[1]}", f"--trusted-ca-file={ca}"]
    etcd = EtcdProcess(folder / "etcd", scheme="https", args=[*args, "--client-cert-auth"])
    return etcd, (ca, ca_key), make_certificate(folder, "broker", *signed)


@pytest.mark.parametrize("authority", ["named", "the system's"])
async def test_certificates_and_their_authority_are_replaced_while_it_runs(
    tmp_path, open_etcd, follow, monkeypatch, caplog, authority
):
    monkeypatch.setattr("newsreel.wire.auth.watched._RECHECK_SECONDS", 0)
    etcd, (ca, _), (cert_file, key_file) = issue_certificates(tmp_path)
    if authority != "named":
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
        ca = None
    with etcd:
        keyspace = await open_etcd(etcd.url, ca_file=ca, cert_file=cert_file, key_file=key_file)
        mirror, numbers = await follow(keyspace)
        key_file.write_text("half written")
        await mirror.reach(await keyspace.transact({}, [put("a", 1)]))
        assert "Keeping what was read before" in caplog.text

        etcd.kill()
        issue_certificates(tmp_path)
        await asyncio.to_thread(etcd.start)
        await mirror.reach(await keyspace.transact({}, [put("b", 2)]))
        assert numbers() == {"a": 1, "b": 2}


async def test_tls_in_both_directions(tmp_path, open_etcd, follow):
    etcd, (ca, ca_key), (cert_file, key_file) = issue_certificates(tmp_path)
    with etcd:
        keyspace = await open_etcd(etcd.url, ca_file=ca, cert_file=cert_file, key_file=key_file)
        mirror, numbers = await follow(keyspace)
        await mirror.reach(await keyspace.transact({}, [put("a", 1)]))
        assert numbers() == {"a": 1}

        with pytest.raises(UnavailableError, match=r"not trusted.*--etcd-ca-file"):
            await open_etcd(etcd.url, cert_file=cert_file, key_file=key_file)
        with pytest.raises(UnavailableError, match="--etcd-cert-file"):
            await open_etcd(etcd.url, ca_file=ca)
        with pytest.raises(UnavailableError, match="https://"):
            await open_etcd(etcd.url.replace("https", "http"))
        with pytest.raises(InvalidInputError, match=r"broker\.pem and .*ca\.key"):
            await open_etcd(etcd.url, cert_file=cert_file, key_file=ca_key)
        with pytest.raises(InvalidInputError, match=r"absent\.pem"):
            await open_etcd(etcd.url, ca_file=tmp_path / "absent.pem")


@pytest.mark.parametrize(
    ("given", "options", "endpoints"),
    [
        ("http://a:1/, b:2,,c", {}, ("http://a:1", "http://b:2", "http://c:2379")),
        (["[::1]", "https://a"], {"ca_file": "ca.pem"}, ("https://[::1]:2379", "https://a")),
    ],
)
def test_endpoints_are_read_as_people_write_them(given, options, endpoints):
    assert EtcdConfig(given, **options).endpoints == endpoints


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (" , ", {}, "no etcd"),
        ("etcd://a:1", {}, "not a URL"),
        ("http://a:port", {}, "not a URL"),
        ("http://a:1/v3", {}, "not a URL"),
        ("http://me:secret@a:1", {}, "holds a user name"),
        ("http://a:1", {"ca_file": "ca.pem"}, "Use https"),
        ("a", {"key_file": "a.key"}, "without its certificate"),
        ("a", {"password": "secret"}, "go together"),
    ],
)
def test_a_bad_configuration_is_named_without_its_password(given, options, message):
    with pytest.raises(InvalidInputError, match=message) as caught:
        EtcdConfig(given, **options)
    assert "secret" not in str(caught.value)
    assert "secret" not in repr(EtcdConfig("a", user="me", password="secret"))
