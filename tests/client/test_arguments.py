"""A caller's mistake is named in the caller's terms, and never reaches the shared connection."""

import datetime
import inspect

import pytest

import newsreel
from newsreel import Change, InvalidInputError, JournalSpec
from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.journals import JournalClient
from newsreel.testing import wait_until

NAME = "client/arguments"
SPEC = JournalSpec(NAME)
NO_ZONE = datetime.datetime(2024, 1, 31)

MISTAKES = {
    "time must be": lambda client: client.offset_at(NAME, None),
    "'36' is not a time": lambda client: client.prune(NAME, before="36"),
    "not nan": lambda client: client.offset_at(NAME, float("nan")),
    "before must be": lambda client: client.prune(NAME, before=datetime.date(2024, 1, 31)),
    "time is a datetime with no zone": lambda client: client.offset_at(NAME, NO_ZONE),
    "before is a datetime with no zone": lambda client: client.prune(NAME, before=NO_ZONE),
    "start is a datetime with no zone": lambda client: client.subscribe("", start=NO_ZONE),
    "sign must be": lambda client: client.fragments(NAME, sign=True),
    "offset must be": lambda client: list(client.read(NAME, "")),
    "set_registers must": lambda client: client.append(NAME, b"", set_registers="owner=ada"),
    "name, not a Journal": lambda client: client.delete(client.journal(NAME)),
    "pass a JournalSpec": lambda client: client.apply(Change(NAME, {"name": NAME})),
    "revision: '3'": lambda client: client.apply(Change(NAME, SPEC, "3")),
    "zone must be": lambda client: newsreel.connect(client.url, zone=3),
}


@pytest.fixture(scope="module")
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(SPEC)
        client.append(NAME, b"x")
        client.flush(NAME)
        yield client


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(client, message):
    with pytest.raises(InvalidInputError, match=message):
        MISTAKES[message](client)


def test_any_value_serves_as_a_flag(client):
    assert client.apply(SPEC, dry_run=None)[0].outcome == "unchanged"
    assert len(client.prune(NAME, end=1, dry_run=1)) == 1
    assert next(client.read(NAME, follow=1)).data == b"x"
    assert client.suspend(NAME, force=1)


def test_a_store_may_be_given_as_a_path(client, newsreel_broker):
    with newsreel.connect(newsreel_broker.store.as_uri()) as bucket:
        wait_until(lambda: bucket.journals(f"name={NAME}"), what="the journal's note")
    [restored] = client.restore(newsreel_broker.store, f"name={NAME}", read_only=1, dry_run=1)
    assert restored.outcome == "exists"


async def test_a_closed_client_of_a_store_refuses_as_that_of_a_broker_does(tmp_path):
    async with JournalClient(tmp_path.as_uri()) as client:
        assert await client.brokers() == []
    with pytest.raises(newsreel.ClosedError):
        await client.brokers()
    with pytest.raises(newsreel.ClosedError):
        await anext(client.read(NAME, follow=True))


def test_the_two_clients_are_documented_alike():
    def documentation(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: (inspect.getdoc(method), list(inspect.signature(method).parameters.values()))
            for name, method in methods
            if not name.startswith("_")
        }

    assert documentation(BlockingJournalClient) == documentation(JournalClient)
    assert all(text for text, _ in documentation(JournalClient).values())
