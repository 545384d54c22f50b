import gzip
import json
import os
import pty
import random
import re
import signal
import sys
from pathlib import Path

import pytest

from newsreel import JournalSpec


@pytest.fixture
def name(client, unique):
    client.apply(JournalSpec(f"{unique}/part=000", labels={"test": unique}))
    return f"{unique}/part=000"


def rows(table):
    return [re.split(r"\s{2,}", line) for line in table.splitlines()[1:]]


def test_apply_is_idempotent_and_a_dry_run_changes_nothing(cli, client, unique):
    spec = f"name: {unique}/a\nlabels: {{test: {unique}}}".encode()
    assert rows(cli("journals", "apply", "--dry-run", input=spec)) == [[f"{unique}/a", "created"]]
    assert client.journals(f"test={unique}") == []
    (cli.cwd / "specs.yaml").write_bytes(spec)
    for outcome in ("created", "unchanged"):
        assert rows(cli("journals", "apply", "-f", "specs.yaml")) == [[f"{unique}/a", outcome]]


def test_one_bad_spec_applies_none(cli, client, unique):
    specs = f"- name: {unique}/a\n- name: {unique}/b\n  replicaton: 1\n"
    assert cli.fails("journals", "apply", input=specs.encode()) == (
        "error: <stdin>:3: [1].replicaton: unknown key. Did you mean 'replication'?\n"
    )
    assert client.journals(f"prefix={unique}/") == []


def test_a_yaml_listing_applies_back_until_someone_changes_a_journal(cli, client, name, unique):
    listing = cli("journals", "list", "-l", f"test={unique}", "-o", "yaml").encode()
    assert rows(cli("journals", "apply", input=listing)) == [[name, "unchanged"]]
    client.apply(JournalSpec(name, sync=True))
    assert "revision" in cli.fails("journals", "apply", input=listing)
    assert rows(cli("journals", "apply", "--force", input=listing)) == [[name, "updated"]]


def test_listings_show_routes_and_suspension(cli, client, name, unique):
    client.append(name, b"x")
    [broker] = map(json.loads, cli("brokers", "list", "-o", "jsonl").splitlines())
    assert rows(cli("journals", "list", name)) == [[name, "active", broker["id"], f"test={unique}"]]
    assert rows(cli("journals", "suspend", name, "--force")) == [[name, "suspended"]]
    listed = json.loads(cli("journals", "list", "-l", f"test={unique}", "-o", "json"))
    assert (listed["name"], listed["suspended"], listed["suspended_offset"]) == (name, True, 1)
    client.apply(JournalSpec(name, sync=True))
    changed = client.journal(name)
    assert changed.created_revision == listed["revision"] < changed.revision


def test_tables_are_listed_with_their_columns_as_text(cli, client, unique):
    schema = {"[bold]id": "bigint", "\x1b[2Jclear": "string"}
    labels = {"table": unique}
    client.apply(*(JournalSpec(f"{unique}/part={n}", labels, schema=schema) for n in (0, 1)))
    row = [unique, "2", "0", "application/x-ndjson", "[bold]id, \\x1b[2Jclear"]
    assert row in rows(cli("tables", "list"))


def test_appends_from_a_pipe_and_a_file_read_back_exactly(cli, client, name):
    data = random.Random(1).randbytes(3 << 20)
    size = len(data)
    (cli.cwd / "data.bin").write_bytes(data)
    first = json.loads(cli("journals", "append", name, input=data))
    second = json.loads(cli("journals", "append", name, "data.bin", "--offset", size))
    assert [first["begin"], first["end"], second["begin"], second["end"]] == [
        0,
        size,
        size,
        2 * size,
    ]
    assert cli.run("journals", "read", name, "--offset", 5) == (data[5:] + data, "")
    assert str(2 * size) in cli.fails("journals", "append", name, "--offset", 0, input=b"late")
    assert client.head(name).offset == 2 * size


def test_an_interrupted_append_is_quiet_and_leaves_nothing(cli, client, name):
    append = cli.start("journals", "append", name)
    append.stdin.write(bytes(2 << 20))  # More than a pipe holds, so the command is reading.
    append.stdin.flush()
    append.send_signal(signal.SIGINT)
    assert append.communicate() == (b"", b"")
    assert (append.returncode, client.head(name).offset) == (130, 0)


def test_a_tail_shows_appends_at_once_and_ends_quietly_with_its_pipe(cli, client, name):
    tail = cli.start("journals", "read", name, "--follow")
    for line in (b"one\n", b"two\n"):
        client.append(name, line)
        assert tail.stdout.readline() == line
    tail.stdout.close()
    client.append(name, b"unread\n")
    assert (tail.wait(60), tail.stderr.read()) == (141, b"")


def test_a_terminal_is_sent_no_escapes(cli, client, name):
    client.append(name, "blå\t\x1b]0;title\x07".encode() + b"\xff\n")
    screen, terminal = pty.openpty()
    cli.run("journals", "read", name, stdout=terminal)
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert shown.decode() == "blå\t\\x1b]0;title\\x07\\xff\r\n"


def test_fragments_name_files_that_hold_the_bytes(cli, client, name):
    client.append(name, b"stored\n")
    client.flush(name)
    client.append(name, b"open\n")
    stored, spooled = rows(cli("journals", "fragments", name))
    assert gzip.decompress(Path(stored[-1]).read_bytes()) == b"stored\n"
    assert spooled == [name, "7", "12", "5 B", "-", "-", "(in spool)"]


def test_reset_head_leaves_a_healthy_journal_alone(cli, client, name):
    client.append(name, b"four")
    assert rows(cli("journals", "reset-head", name)) == [[name, "4"]]
    assert "Add --yes" in cli.fails("journals", "reset-head", "-l", f"name={name}", status=2)
    assert rows(cli("journals", "reset-head", "-l", f"name={name}", "--yes")) == [[name, "4"]]


def test_restore_shows_no_head_for_a_journal_that_it_leaves_alone(cli, client, name):
    client.append(name, b"four")
    client.flush(name)
    assert rows(cli("journals", "restore", "-l", f"name={name}")) == [[name, "exists", "-"]]
    assert [one.head for one in client.restore(None, f"name={name}")] == [None]


def test_deleting_by_selector_needs_a_selector_and_a_yes(cli, client, name, unique):
    assert "name a journal" in cli.fails("journals", "delete", "-l", "", "--yes", status=2)
    assert "--yes" in cli.fails("journals", "delete", "-l", f"test={unique}", status=2)
    assert rows(cli("journals", "delete", "-l", f"test={unique}", "--yes")) == [[name, "deleted"]]
    assert client.journals(f"test={unique}") == []


def editor_that_adds(line):
    return {
        "VISUAL": f"""{sys.executable} -c 'import sys; open(sys.argv[1], "a").write("{line}")'"""
    }


def test_edit_applies_what_changed_and_keeps_a_refused_file(cli, client, name):
    cli.env["TMPDIR"] = str(cli.cwd)
    assert rows(cli("journals", "edit", name, env=editor_that_adds("sync: false"))) == [
        [name, "updated"]
    ]
    assert not client.journal(name).spec.sync
    message = cli.fails("journals", "edit", name, env=editor_that_adds("replication: 9"))
    [kept] = cli.cwd.glob("*.yaml")
    assert f"apply -f {kept}" in message
    assert kept.read_text().endswith("replication: 9")


def test_a_misspelt_journal_gets_one_line_with_the_nearest_name(cli, name):
    [line] = cli.fails("journals", "read", name + "0").splitlines()
    assert line.startswith("error: ")
    assert f"Did you mean {name!r}?" in line


def test_failures_of_files_are_one_message(cli, client, name):
    assert cli.fails("journals", "append", name, "no\x1b[mfile") == (
        "error: no\\x1b[mfile: No such file or directory.\n"
    )
    with open("/dev/full", "wb") as full:
        assert cli.fails("journals", "list", stdout=full) == "error: No space left on device.\n"


def test_tables_are_listed_though_a_pipeline_s_progress_is_of_a_later_version(cli, client, unique):
    log = f"newsreel-spark/pipelines/{unique}"
    client.apply(JournalSpec(log), JournalSpec(f"{unique}/part=000", labels={"table": unique}))
    client.append(log, b'{"version":2}\n', set_registers={"progress": "0"})
    try:
        out, err = cli.run("tables", "list")
    finally:
        client.delete(log)
    assert unique in out.decode()
    assert f"warning: the lag of pipelines is not shown, because the progress in {log}" in err


@pytest.mark.parametrize(
    "words", ["read", "read --records", "append", "append --transaction", "delete"]
)
def test_a_table_s_name_in_place_of_a_journal_s_leads_to_its_selector(cli, client, unique, words):
    client.apply(JournalSpec(f"{unique}/part=000", {"table": unique}))
    assert cli.fails("journals", *words.split(), unique) == (
        f"error: {unique!r} is a table, not a journal. "
        f"Choose its journals with -l table={unique}.\n"
    )


def test_flush_puts_the_chosen_journals_into_files(cli, client, unique, newsreel_broker):
    def stored():
        files = ((newsreel_broker.store / name).glob("*.gz") for name in names)
        return [b"".join(gzip.decompress(file.read_bytes()) for file in own) for own in files]

    names = [f"{unique}/a", f"{unique}/b", f"{unique}/empty"]
    client.apply(*(JournalSpec(name, {"test": unique}) for name in names))
    client.append(names[0], b"one")
    client.append(names[1], b"other")
    assert rows(cli("journals", "flush", names[0])) == [[names[0], "3"]]
    assert stored()[0] == b"one"
    flushed = rows(cli("journals", "flush", "-l", f"test={unique}"))
    assert flushed == [[names[0], "3"], [names[1], "5"], [names[2], "0"]]
    assert stored() == [b"one", b"other", b""]


def test_append_to_a_table_takes_a_file_as_it_was_saved_or_says_why_not(cli, client, unique):
    name = client.create_table(unique, schema={"text": "string"}).journals[0]
    line = b'{"text": "%s"}' % (b"x" * 1000)
    (cli.cwd / "saved").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([line] * 2000))
    cli("journals", "append", name, "saved")
    cli("journals", "append", name, input=line)
    assert "record 2 " in cli.fails("journals", "append", name, input=line + b"\n" + line[:-1])
    assert "UTF-16" in cli.fails("journals", "append", name, input=line.decode().encode("utf-16"))
    assert len(list(client.subscribe(f"table={unique}", follow=False))) == 2001
