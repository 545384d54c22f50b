"""What the machine's other users can reach, when there are no keys."""

import contextlib
import errno
import http.client
import os
import socket
import stat
import struct
import subprocess
import sys
import urllib.parse
from pathlib import Path

import grpc
import pytest

import newsreel
from newsreel.gateway.port import owners
from newsreel.gateway.port.security import Security
from newsreel.server.config import addresses_of
from newsreel.store.backends import folder as folder_store
from newsreel.store.urls import open_store
from newsreel.testing import BrokerProcess, ConsumerProcess, wait_until
from newsreel.testing.ports import free_port
from newsreel.testing.security import Secrets
from tests.gateway.gazette.stubs import JournalStub, ShardStub
from tests.system.security import relay

REFUSAL = f"only the user who runs it, uid {os.geteuid()}, and you are uid 65534. .*--insecure"
SERVED = f"{Path(__file__).parents[2] / 'consumer/apps.py'}:Served"
LABELS = {"table": "Tally_in", "content-type": "application/x-ndjson"}


@pytest.fixture(scope="module", autouse=True)
def _as_on_a_shared_machine():
    usual = os.umask(0o022)
    with pytest.MonkeyPatch.context() as patch:
        if os.geteuid() != 0:
            patch.setenv("PYTHONPATH", str(Path(__file__).with_name("disguise")), os.pathsep)
        yield
    os.umask(usual)


@contextlib.contextmanager
def as_another_user(url):
    """A URL by which any client reaches `url` from a process of another user."""
    scheme, _, port = url.split(":")
    command = [sys.executable, "-I", relay.__file__, port]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"{scheme}://127.0.0.1:{int(process.stdout.readline())}"


def fetch(url, line, body=None):
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)) as link:
        link.request(*line.split(), body)
        response = link.getresponse()
        return response.status, response.read().decode()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("private") / "data") as broker:
        with newsreel.connect(broker.url) as client:
            client.apply(newsreel.JournalSpec("diary"))
            client.append("diary", b"mine\n")
            client.flush("diary")
        yield broker
        assert "Traceback" not in broker.output()


def check_refusals(url, stub, lines):
    with as_another_user(url) as theirs:
        for line in lines:
            status, text = fetch(theirs, line, b"theirs\n" if line.startswith("PUT") else None)
            assert (status, "you are uid 65534" in text) == (403, True), line
            assert fetch(url, line)[0] < 300, line
        assert fetch(theirs, "GET /debug/ready") == (200, "ready\n")
        with stub(theirs) as refused, stub(url) as served:
            for _ in range(2):
                with pytest.raises(grpc.RpcError, match=REFUSAL) as raised:
                    refused.Apply()
                assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED
            assert served.Apply().status == 0


def test_a_broker_serves_its_own_user_and_no_other(broker):
    lines = ["GET /diary", "PUT /diary", "GET /debug/metrics", "GET /~console/api/overview"]
    check_refusals(broker.url, JournalStub, lines)
    with as_another_user(broker.url) as url, newsreel.connect(url) as other:
        with pytest.raises(newsreel.ForbiddenError, match=REFUSAL):
            other.journals()
        with pytest.raises(newsreel.ForbiddenError, match=REFUSAL):
            other.append("diary", b"theirs\n")
    assert fetch(broker.url, "GET /diary")[1] == "mine\n"


def test_so_does_a_consumer_whose_folder_is_private_too(broker, tmp_path):
    with newsreel.connect(broker.url) as client:
        client.apply(newsreel.JournalSpec("Tally_in/part=000", labels=LABELS))
    folder = tmp_path / "consumer"
    with ConsumerProcess(SERVED, folder, broker=broker.url, env={"APP": "Tally"}) as consumer:
        wait_until(lambda: consumer.query("/debug/stat", shard="*"), 120)
        check_refusals(consumer.url, ShardStub, ["GET /counts?shard=*", "GET /debug/metrics"])
        assert mode(folder) == mode(folder / "Tally/process-0/shards") == 0o700


def test_so_does_an_embedded_broker(tmp_path):
    with newsreel.connect(data=tmp_path / "data") as owner, as_another_user(owner.url) as url:
        assert fetch(owner.url, "GET /~console/api/overview")[0] == 200
        with newsreel.connect(url) as other, pytest.raises(newsreel.ForbiddenError, match=REFUSAL):
            other.journals()
    assert (mode(tmp_path / "data"), mode(tmp_path / "data/embedded/broker.log")) == (0o700, 0o600)


def test_the_refusal_comes_through_tls(tmp_path):
    secrets = Secrets(tmp_path, keys=False)
    with BrokerProcess(tmp_path / "data", secrets=secrets) as own, as_another_user(own.url) as url:
        with newsreel.connect(own.url, credentials=secrets.credentials()) as owner:
            assert owner.journals() == []
        other = newsreel.connect(url, credentials=secrets.credentials())
        with other, pytest.raises(newsreel.ForbiddenError, match=REFUSAL):
            other.journals()


def test_others_are_served_with_a_token_or_when_that_is_asked_for(
    secured, secrets, tmp_path, monkeypatch
):
    with (
        as_another_user(secured.url) as url,
        newsreel.connect(url, credentials=secrets.credentials()) as other,
    ):
        assert other.brokers()
    with BrokerProcess(tmp_path / "a", args=["--insecure"]) as own, as_another_user(own.url) as url:
        assert fetch(url, "GET /debug/metrics")[0] == 200
    monkeypatch.setenv("NEWSREEL_INSECURE", "1")
    with newsreel.connect(data=tmp_path / "b") as owner, as_another_user(owner.url) as url:
        assert fetch(url, "GET /debug/metrics")[0] == 200


@contextlib.contextmanager
def connection(listen="127.0.0.1", dial=None, source=None):
    family = socket.AF_INET6 if ":" in listen else socket.AF_INET
    with socket.create_server((listen, 0), family=family) as listener:
        owners.check_users_are_known(listener)
        address = (dial or listen, listener.getsockname()[1])
        caller = socket.create_connection(address, source_address=source)
        with caller, listener.accept()[0] as accepted:
            yield caller, accepted


@pytest.mark.parametrize(
    ("listen", "dial"),
    # The last is how a JVM calls.
    [("127.0.0.1", None), ("127.0.0.3", None), ("::1", None), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_the_kernel_names_a_caller_for_as_long_as_it_holds_its_socket(listen, dial):
    with connection(listen, dial) as (caller, accepted):
        assert owners.user_at_other_end(accepted) == os.geteuid()
        caller.shutdown(socket.SHUT_WR)
        assert accepted.recv(1) == b""
        assert owners.user_at_other_end(accepted) == os.geteuid()
        caller.close()
        assert owners.user_at_other_end(accepted) is None


def test_a_listener_does_not_pass_for_a_caller_that_had_its_port():
    # A port that the kernel picks for a caller may be shared with other connections.
    with connection(source=("127.0.0.1", free_port())) as (caller, accepted):
        was = caller.getsockname()
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        caller.close()
        with socket.create_server(was):
            assert owners._owner(socket.AF_INET, was, accepted.getsockname()) is None
            assert owners.user_at_other_end(accepted) is None


def test_a_kernel_that_does_not_name_callers_stops_the_start(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")

    monkeypatch.setattr(owners, "_owner", unsupported)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(newsreel.InvalidInputError, match="NEWSREEL_INSECURE=1"):
            addresses_of(listener, None, Security())
        assert addresses_of(listener, None, Security(insecure=True)).loopback


def test_a_new_data_folder_is_private(broker):
    assert mode(broker.data) == mode(broker.store) == 0o700


def test_a_data_folder_that_was_there_keeps_its_mode_and_shows_no_rows(tmp_path):
    data = tmp_path / "data"
    data.mkdir(0o755)
    with newsreel.connect(data=data) as client:
        client.apply(newsreel.JournalSpec("diary"))
        client.append("diary", b"mine\n")
        assert {mode(path) for path in data.glob("keyspace.db*")} == {0o600}
    assert (mode(data), mode(data / "store"), mode(data / "staging")) == (0o755, 0o700, 0o700)


def test_a_new_store_is_private_and_one_that_was_shared_stays_so(tmp_path, monkeypatch):
    def closed_on_the_way_to_a_file_in(store):
        open_store(f"file://{tmp_path}/{store}/").put("a/b", [b"bytes"])
        way = Path(store, "a/b")
        return [str(one) for one in (way, *way.parents[:-1]) if not mode(tmp_path / one) & 0o004]

    assert closed_on_the_way_to_a_file_in("deep/new") == ["deep/new"]
    (tmp_path / "shared").mkdir(0o755)
    assert closed_on_the_way_to_a_file_in("shared") == []
    monkeypatch.setattr(folder_store, "_confines", [tmp_path / "shared", tmp_path / "allowed"])
    assert closed_on_the_way_to_a_file_in("shared/within") == []
    assert closed_on_the_way_to_a_file_in("allowed/within") == ["allowed"]
