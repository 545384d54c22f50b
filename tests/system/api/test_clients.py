"""The public clients: their names, and how they open and close."""

import asyncio
import inspect
import subprocess
import sys

import pytest

import newsreel
from newsreel.model import errors


def run_python(code, cwd):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(autouse=True)
def _no_broker_named(monkeypatch):
    monkeypatch.delenv("NEWSREEL_BROKER", raising=False)
    monkeypatch.delenv("NEWSREEL_DATA", raising=False)


def test_a_script_that_never_closes_still_stores_its_appends(tmp_path):
    code = """if True:
        import newsreel
        client = newsreel.connect()
        plain = newsreel.FragmentSpec(compression_codec="none")
        client.apply(newsreel.JournalSpec("a/bc", fragment=plain))
        client.submit("a/bc", b"unawaited")
    """
    run_python(code, tmp_path)
    assert [file.read_bytes() for file in tmp_path.rglob("*.raw")] == [b"unawaited"]


def test_every_public_name_exists_and_every_error_is_public():
    exported = {getattr(newsreel, name) for name in newsreel.__all__}
    kinds = {kind for _, kind in inspect.getmembers(errors, inspect.isclass)}
    assert {kind for kind in kinds if issubclass(kind, Exception)} <= exported
    assert callable(newsreel.spark.register)
    assert not hasattr(newsreel, "conect")


def test_the_two_clients_have_the_same_methods():
    def methods(client):
        return {
            name: list(inspect.signature(method).parameters)
            for name, method in inspect.getmembers(client, inspect.isfunction)
            if not name.startswith("_")
        }

    assert methods(newsreel.Client) == methods(newsreel.aio.Client)


async def test_an_awaited_client_works_until_it_is_closed(newsreel_broker):
    client = await newsreel.aio.connect(newsreel_broker.url)
    await client.apply(newsreel.JournalSpec("api/awaited"))
    assert await client.append("api/awaited", b"abc") == newsreel.Commit(0, 3)
    await client.close()
    await client.close()
    with pytest.raises(newsreel.ClosedError):
        await client.append("api/awaited", b"late")


async def test_a_cancelled_connect_lets_go_of_the_embedded_broker(tmp_path):
    connecting = asyncio.ensure_future(newsreel.aio.connect(data=tmp_path))
    await asyncio.sleep(0)
    connecting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await connecting
    assert (tmp_path / "broker.lock").exists()
    assert not (tmp_path / "broker.url").exists()


def test_a_bad_name_is_refused_by_the_call_to_submit(tmp_path):
    with newsreel.connect(data=tmp_path) as client, pytest.raises(newsreel.InvalidInputError):
        client.submit("no spaces", b"x")
