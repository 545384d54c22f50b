"""Opens what each release wrote: at another path, after a reboot, and years later."""

import contextlib
import json
import sqlite3
import subprocess
import sys
from importlib.metadata import version

import psycopg
import pytest

import newsreel
from newsreel.export import export
from newsreel.ingest import ingest
from newsreel.model import envelope
from newsreel.model.formats import DATA_FOLDER
from newsreel.testing import BrokerProcess, PostgresServer, Runner, wait_until
from tests.lake.export.exports import READERS
from tests.system.releases import applications, archive, contents
from tests.system.releases.contents import FIRST, REGISTERS, SECOND, TRIPS, UNSTORED, trip

STORED = FIRST + SECOND
WHOLE = (*(f"codecs/{codec}" for codec in contents.CODECS), "kept/dated", "kept/suspended")
NEW_TRIP = TRIPS[-1] + 1


@pytest.fixture(params=archive.releases())
def folder(request, tmp_path):
    return archive.unpack(request.param, tmp_path / "moved here")


@pytest.fixture
def client(folder):
    with newsreel.connect(data=folder / "data") as client:
        yield client


def read(client, name, **options):
    return b"".join(chunk.data for chunk in client.read(name, **options))


def ids(client, table, **options):
    return [one.value["id"] for one in client.subscribe(f"table={table}", follow=False, **options)]


def publish_new_trip(client):
    with client.publisher("table=trips") as publisher, publisher.transaction():
        publisher.publish(trip(NEW_TRIP))


def check_goes_on(client, name, content):
    assert read(client, name) == content
    assert client.head(name).registers == REGISTERS
    assert client.append(name, b"new", check_registers=REGISTERS).begin == len(content)
    client.flush(name)
    assert read(client, name) == content + b"new"


def check_consumers_go_on(client, *classes):
    publish_new_trip(client)
    everything = [*TRIPS, NEW_TRIP]
    sums = [
        {"id": id, "total": contents.totals(range(1, id + 1))[trip(id)["city"]]}
        for id in everything
    ]
    for application in classes:
        with Runner(application, client.url) as runner:
            state = runner.query("/state")
            assert state == {"totals": contents.totals(everything), "timers": ["far off"]}
            assert runner.output(f"table={application.name}") == sums


def test_this_release_has_an_archive_that_is_not_replaced_by_mistake():
    assert version("newsreel") in archive.releases(), "run `python -m tests.system.releases`"
    command = [sys.executable, "-m", "tests.system.releases"]
    root = archive.path_of("any").parents[4]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 1
    assert "--force" in done.stderr


def test_journals_read_whole_and_go_on_at_their_heads(client):
    assert client.journal("kept/suspended").suspended
    assert [one.name for one in client.journals("city=bergen")] == ["kept/dated"]
    for name in WHOLE:
        check_goes_on(client, name, STORED)

    assert read(client, "kept/pruned") == SECOND
    with pytest.raises(newsreel.GapError, match="pruned"):
        read(client, "kept/pruned", offset=1)

    assert not client.journals("name=kept/deleted")
    client.apply(newsreel.JournalSpec("kept/deleted"))
    check_goes_on(client, "kept/deleted", STORED)


def test_what_was_stored_is_synced_from_now_on_and_closed_to_older_releases(client, folder):
    assert [one.name for one in client.journals() if not one.spec.sync] == []
    identity = json.loads((folder / "data/identity.json").read_text())
    assert identity["value"]["layout"] == DATA_FOLDER.version


def test_the_spools_of_a_killed_broker_give_back_every_acknowledged_byte(client):
    content = STORED + UNSTORED
    check_goes_on(client, "killed/synced", content)

    # After a reboot, a spool that was never synced cannot prove where its journal ended.
    with pytest.raises(newsreel.HeadUnknownError, match="reset-head"):
        client.append("killed/unsynced", b"new")
    head = client.reset_head("killed/unsynced")
    assert client.append("killed/unsynced", b"new").begin == head > len(content)
    assert read(client, "killed/unsynced", skip_gaps=True) == content + b"new"


def test_each_table_gets_its_record_and_its_specs_stay_as_they_are(folder):
    def stored_specs():
        with contextlib.closing(sqlite3.connect(folder / "data/keyspace.db")) as keyspace:
            return keyspace.execute("SELECT * FROM entries WHERE key LIKE 'journals/%'").fetchall()

    before = stored_specs()
    with newsreel.connect(data=folder / "data") as client:
        wait_until(lambda: all(one.table for one in client.journals("table")), what="the records")
        journals = client.journals("table")
    assert stored_specs() == before
    stored = {key: envelope.decode(value, newsreel.JournalSpec) for key, value, *_ in before}
    assert [one.spec for one in journals] == [stored[f"journals/{one.name}"] for one in journals]

    records = {one.table.name: one.table for one in journals}
    assert records.keys() == contents.TABLES.keys()
    for name, (schema, content_type, key, latest_per, count) in contents.TABLES.items():
        record = records[name]
        assert [*(record.schema or {}).items()] == [*schema.items()]
        assert (record.content_type, record.uuid_key) == (content_type, None)
        assert (record.key, record.latest_per) == (key, latest_per)
        assert record.partitions == tuple(f"{name}/part={part:03}" for part in range(count))
        assert (record.version, record.has_history, record.paused) == (1, False, False)
    with newsreel.connect((folder / "data/store").as_uri()) as bucket:
        assert {one.table.name: one.table for one in bucket.journals("table")} == records


def test_ingest_knows_what_it_has_loaded(client, tmp_path):
    file = tmp_path / "sales.csv"
    jam = (4, "jam", None, None, None)
    for framing in contents.FRAMINGS:
        table = f"sales_{framing}"
        file.write_bytes(contents.SALES_CSV.encode())
        assert ingest(client, [str(file)], table).added == 0
        file.write_bytes(contents.SALES_CSV.encode() + b"4,jam,,,\n")
        assert ingest(client, [str(file)], table).added == 1
        batches = client.subscribe(f"table={table}", follow=False).arrow()
        rows = [tuple(row.values()) for batch in batches for row in batch.to_pylist()]
        assert sorted(rows) == [*contents.SALES, jam]
        with pytest.raises(newsreel.InvalidInputError, match="partitioned by 'item'"):
            ingest(client, [str(file)], table, key="price")


def test_subscriptions_and_exports_go_on_after_what_they_have_seen(client, folder):
    publish_new_trip(client)
    assert ids(client, "trips") == [*TRIPS, NEW_TRIP]

    position = newsreel.Position.from_json((folder / "position.json").read_text())
    assert ids(client, "trips", start=position) == [*TRIPS[contents.POSITION_AFTER :], NEW_TRIP]

    assert export(client, "trips", folder / "export").rows == 1
    for read in READERS.values():
        assert sorted(row["id"] for row in read(folder / "export")) == [*TRIPS, NEW_TRIP]


def test_consumers_recover_their_state_and_handle_only_new_input(client):
    check_consumers_go_on(client, *applications.EMBEDDED)


def test_a_consumer_goes_on_from_its_row_in_postgres(client, folder):
    with PostgresServer() as server:
        with psycopg.connect(server.dsn) as database:
            database.execute((folder / "postgres.sql").read_text())
        check_consumers_go_on(client, applications.in_postgres(server.dsn))


def test_the_store_alone_is_enough_to_read_and_to_restore(folder, tmp_path):
    store = tmp_path / "new/store"
    store.parent.mkdir()
    (folder / "data/store").rename(store)
    with newsreel.connect(store.as_uri()) as client:
        assert ids(client, "trips") == [*TRIPS]
    with newsreel.connect(data=store.parent) as client:
        outcomes = {one.name: one.outcome for one in client.restore()}
        assert {name for name, outcome in outcomes.items() if outcome != "restored"} == {
            "killed/synced",
            "killed/unsynced",
        }
        tables = [one.table for one in client.journals("table")]
        assert {one.name: (len(one.partitions), one.cuts, one.source) for one in tables} == {
            name: (count, (), "") for name, (*_, count) in contents.TABLES.items()
        }
        check_goes_on(client, "codecs/GZIP", STORED)
        assert read(client, "kept/pruned") == SECOND
        check_consumers_go_on(client, applications.InSQLite)


def test_a_key_file_still_signs_and_verifies(folder):
    keys = f"--auth-keys-file={folder / 'keys'}"
    command = [sys.executable, "-m", "newsreel", "tokens", "create", keys, "--table=trips"]
    new, old = subprocess.check_output(command, text=True), (folder / "token").read_text()
    with BrokerProcess(folder / "data", args=[keys]) as broker:
        with newsreel.connect(broker.url, token=new.strip()) as client:
            assert ids(client, "trips") == [*TRIPS]
        # Only a token whose signature is good gets as far as its expiry.
        with (
            newsreel.connect(broker.url, token=old.strip()) as client,
            pytest.raises(newsreel.UnauthenticatedError, match="expired"),
        ):
            client.journals()
