import asyncio
import json

import pytest

import newsreel
from newsreel.client.blocking import inner
from newsreel.client.tables import find_table
from newsreel.formats.keys.mapping import partition_of
from newsreel.model import envelope
from newsreel.tables.deletion import erase, plan_deletion
from newsreel.tables.making import ensure_table
from newsreel.testing import BrokerProcess
from newsreel.testing.security import Secrets
from tests.tables.test_operations import overwrite_keys

STATIONS = [f"station {n}" for n in range(12)]


def rows(client, table):
    return [message.value for message in client.subscribe(f"table={table}", follow=False)]


def load(cli, table, text, *flags, **options):
    (cli.cwd / "rows.csv").write_text(text)
    return cli.run("ingest", "rows.csv", "--table", table, *flags, **options)[1]


def test_a_table_that_is_made_takes_records_by_its_key(cli, client, unique):
    make = ("tables", "create", unique, "--key", "station", "--partitions", 3)
    make += ("--type", "station=string", "--type", "n=int")
    assert cli(*make) == f"Made {unique}.\n"
    assert cli(*make) == f"{unique} exists already.\n"
    assert cli("tables", "create", unique) == f"{unique} exists already.\n"
    assert "another key" in cli.fails("tables", "create", unique, "--key", "n")
    assert "'n' of that type" in cli.fails("tables", "create", unique, "--type", "n=date")
    assert "SQL could not tell" in cli.fails("tables", "create", unique.upper())
    listed = map(json.loads, cli("tables", "list", "-o", "json").splitlines())
    [made] = [table for table in listed if table["name"] == unique]
    assert (made["key"], made["schema"]) == ("station", {"station": "string", "n": "int"})

    lines = "".join(json.dumps({"station": one, "n": 1}) + "\n" for one in STATIONS).encode()
    append = ("journals", "append", "-l", f"table={unique}")
    cli(*append, input=lines)
    assert "partitioned by 'station'" in cli.fails(*append, "--key", "n", input=lines)
    names = made["journals"]
    placed = client.subscribe(f"table={unique}", follow=False)
    assert sorted((one.value["station"], one.journal) for one in placed) == sorted(
        (one, names[partition_of(one, names)]) for one in STATIONS
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--key", "staton", "--type", "station=string"], "Did you mean 'station'"),
        (["--key", ""], "the key is empty"),
        (["--key", "a", "--framing", "csv"], "needs a --type"),
        (["--type", "a=int", "--type", "a=string"], "'a'"),
    ],
)
def test_a_table_that_could_not_work_is_not_made(cli, client, unique, flags, expected):
    assert expected in cli.fails("tables", "create", unique, *flags, status=2)
    assert not client.journals(f"table={unique}")


def test_a_table_is_altered_and_shows_its_history(cli, client, unique):
    cli("tables", "create", unique, "--type", "a=int", "--type", "b=int", "--retention", "30d")
    client.append(f"{unique}/part=000", b'{"a":1}\n')
    alter = ("tables", "alter", unique, "--add", "c=date", "--widen", "a=double")
    alter += ("--rename", "a=x", "--drop", "b", "--partitions", 2)
    assert cli(*alter, "--dry-run") == f"Would alter {unique}.\n"
    assert cli(*alter) == f"Altered {unique}.\n"
    assert "no change is given" in cli.fails("tables", "alter", unique, status=2)
    assert "--rename 'x' has no" in cli.fails("tables", "alter", unique, "--rename", "x", status=2)
    shown = json.loads(cli("tables", "show", unique, "-o", "json"))
    assert shown["columns"] == [
        {"id": 1, "name": "x", "type": "double"},
        {"id": 3, "name": "c", "type": "date"},
    ]
    assert [cut["offsets"] for cut in shown["cuts"]] == [{f"{unique}/part=000": 8}]
    history = [event["change"] for event in shown["history"]]
    assert history == [
        "renamed a to x",
        "widened x from int to double",
        "dropped b",
        "added c (date)",
        f"cut from 1 to 2 partitions, at offset 8 of {unique}/part=000",
    ]
    text = cli("tables", "show", unique)
    assert all(part in text for part in (*history, shown["id"], "720h", f"{unique}/part=001"))
    file = cli("tables", "show", unique, "-o", "yaml")
    assert "unchanged" in cli("tables", "apply", input=file.encode())


def test_a_broken_table_is_listed_with_its_remedy(alone, tmp_path):
    with BrokerProcess(tmp_path / "broker") as broker, newsreel.connect(broker.url) as client:
        alone.env["NEWSREEL_BROKER"] = broker.url
        client.create_table("good", schema={"n": "int"})
        broker.terminate()
        shared = newsreel.JournalSpec("shared", {"table": ["one", "two"]})
        asyncio.run(overwrite_keys(broker, {"journals/shared": envelope.encode(shared)}))
        broker.start()
        out, err = alone.run("tables", "list")
        assert [line.split()[-1] for line in out.decode().splitlines()[1:]] == [
            "n",
            "(broken)",
            "(broken)",
        ]
        assert "'one' cannot be used" in err
        assert "journals edit" in err
        assert "also part of the table 'two'" in alone.fails("tables", "delete", "one", "--yes")


def test_csv_records_go_by_the_tables_key(cli, client, unique):
    types = ("--type", "n=int", "--type", "day=date")
    cli("tables", "create", unique, "--key", "day", "--partitions", 3, "--framing", "csv", *types)
    lines = "".join(f"{n},2024-02-{n:02}\n" for n in range(1, 13)).encode()
    cli("journals", "append", "-l", f"table={unique}", "--format", "csv", input=lines)
    names = find_table(client, unique).journal_names
    placed = list(client.subscribe(f"table={unique}", follow=False))
    assert len(placed) == 12
    assert all(one.journal == names[partition_of(one.value["day"], names)] for one in placed)


def test_a_deleted_table_leaves_nothing_to_the_next_of_its_name(cli, client, unique):
    load(cli, unique, "zip\n10001\n10002\n", "--partitions", 2)
    assert "--yes" in cli.fails("tables", "delete", unique, status=2)
    assert "with 2 journals," in cli("tables", "delete", unique, "--dry-run")
    assert len(rows(client, unique)) == 2

    assert cli("tables", "delete", unique, "--yes") == f"Deleted {unique} and its 2 files.\n"
    assert not client.journals(f"table={unique}")
    said = load(cli, unique, "zip\n10001\n10002\n", "--type", "zip=string", "--partitions", 2)
    assert "warning" not in said
    assert sorted(row["zip"] for row in rows(client, unique)) == ["10001", "10002"]
    names = find_table(client, unique).journal_names
    assert names == [f"{unique}/build=2/part=000", f"{unique}/build=2/part=001"]
    cli("journals", "verify", "-l", f"table={unique}")


def test_an_export_does_not_add_the_next_tables_rows_to_the_last_ones(cli, unique):
    load(cli, unique, "n\n1\n")
    cli("tables", "export", unique, "out")
    cli("tables", "delete", unique, "--yes")
    load(cli, unique, "n\n1\n")
    assert "--rebuild" in cli.fails("tables", "export", unique, "out")


def test_journals_that_were_deleted_earlier_are_erased_too(alone):
    load(alone, "t", "n\n1\n2\n3\n", "--partitions", 3)
    load(alone, "t2", "n\n4\n")
    alone("journals", "delete", "-l", "table=t", "--yes")
    assert "t/part=002" in alone("tables", "delete", "t", "--dry-run")
    assert alone("tables", "delete", "t", "--yes") == "Deleted t and its 3 files.\n"
    [store] = alone.cwd.glob("*/store")
    assert [path for path in (store / "t").rglob("*") if path.is_file()] == []
    assert alone("journals", "read", "-l", "table=t2") == '{"n":4}\n'
    assert "there is no table 't'" in alone.fails("tables", "delete", "t", "--yes")


def test_a_deletion_that_was_cut_short_is_finished(cli, client, unique):
    load(cli, unique, "n\n1\n")
    inner(client).call(erase, inner(client).call(plan_deletion, unique))
    with pytest.raises(newsreel.NotAllowedError):
        client.append(f"{unique}/part=000", b'{"n":2}\n')
    cli("tables", "delete", unique, "--yes")
    cli("tables", "create", unique)
    load(cli, unique, "n\n1\n")
    assert rows(client, unique) == [{"n": 1}]


def test_deleting_a_mounted_table_leaves_its_owners_files(alone):
    load(alone, "theirs", "n\n1\n", "--data", "owner")
    store = (alone.cwd / "owner/store").as_uri() + "/"
    alone("journals", "restore", "--data", "guest", store, "--read-only")
    assert "journals delete" in alone.fails("tables", "delete", "theirs", "-y", "--data", "guest")
    for folder in ("owner", "guest"):
        assert alone("journals", "read", "-l", "table=theirs", "--data", folder) == '{"n":1}\n'


def test_a_table_that_is_made_again_starts_afresh(cli, client, unique, tmp_path):
    elsewhere = newsreel.FragmentSpec(stores=[(tmp_path / "other").as_uri()])
    [journal] = ensure_table(client, unique, None, fragment=elsewhere).journal_names
    client.append(journal, b'{"n":1}\n')
    client.flush(journal)
    client.delete(journal)
    assert cli("tables", "create", unique, "--type", "n=string") == f"Made {unique}.\n"
    assert find_table(client, unique).journal_names == [f"{unique}/build=2/part=000"]
    assert rows(client, unique) == []
    cli("tables", "delete", unique, "--yes")
    assert [path for path in (tmp_path / "other" / unique).rglob("*") if path.is_file()] == []


def test_a_restored_cluster_knows_which_tables_were_deleted(alone, tmp_path):
    for table in ("erased", "unlisted", "kept"):
        load(alone, table, "n\n1\n", "--data", "old")
    alone("tables", "delete", "erased", "--yes", "--data", "old")
    alone("journals", "delete", "unlisted/part=000", "--data", "old")
    store = tmp_path / "old/store"
    (store / f".newsreel/heads/{'0' * 40}.json").write_text("damaged")
    with BrokerProcess(tmp_path / "new", store=store) as new, newsreel.connect(new.url) as client:
        assert {one.outcome for one in client.restore()} == {"restored"}
        alone.env["NEWSREEL_BROKER"] = new.url
        load(alone, "erased", "n\n2\n")
        assert find_table(client, "erased").journal_names == ["erased/build=2/part=000"]
        assert (rows(client, "erased"), rows(client, "kept")) == ([{"n": 2}], [{"n": 1}])
        assert alone("tables", "delete", "unlisted", "-y") == "Deleted unlisted and its 1 file.\n"


def test_a_token_that_cannot_reach_the_ledger_deletes_nothing(alone, tmp_path):
    secrets = Secrets(tmp_path / "secrets")
    with BrokerProcess(tmp_path / "broker", secrets=secrets) as broker:
        alone.env |= {"NEWSREEL_BROKER": broker.url, **secrets.client_env()}
        load(alone, "t", "n\n1\n")
        narrow = secrets.client_env(secrets.token("all", "table=t"))
        assert "newsreel-ingest/t" in alone.fails("tables", "delete", "t", "--yes", env=narrow)
        assert alone("journals", "read", "-l", "table=t") == '{"n":1}\n'


def test_a_listing_names_only_the_columns_that_fit_its_line(cli, client, unique):
    client.create_table(unique, schema={f"a_rather_long_{n}": "int" for n in range(5)})
    [line] = (each for each in cli("tables", "list").splitlines() if each.startswith(unique))
    assert line.endswith("  a_rather_long_0 and 4 more")
