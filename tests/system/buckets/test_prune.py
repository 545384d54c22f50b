import datetime
import functools
import json
import os
import time

import pytest
from msgspec.structs import replace

import newsreel
from newsreel import Codec, GapError, InvalidInputError, JournalSpec, NotAllowedError
from newsreel.client.blocking import inner
from newsreel.client.journals import seek
from newsreel.model.fragment import fragment_path
from newsreel.model.times import MICROS, Times
from newsreel.model.units import parse_time
from newsreel.records.index import read_index, times_pages, write_index
from newsreel.store.fragments import list_fragments
from newsreel.testing import wait_until
from newsreel.wire.messages import FRAGMENTS_PER_PAGE
from tests.system.buckets.history import read, write


def begins(client, name):
    return [file.begin for file in list_fragments(client.journal(name).stores, name)]


def age(client, name, *times):
    """As if each file's bytes had been appended then."""
    journal = client.journal(name)
    for file, text in zip(client.fragments(name), times, strict=True):
        header, body = read_index(journal.stores, name, file.end)
        pages = times_pages(Times([file.begin], [int(parse_time(text) * MICROS)]))
        header = replace(header, first_time=pages[0].time, reached=None)
        write_index(file.store, name, header, replace(body, times=pages))
    # Or its broker would go by the indexes that it remembers.
    client.apply(replace(journal.spec, labels={**journal.spec.labels, "aged": "yes"}))


def test_unset_retention_deletes_nothing(local, name, command, newsreel_broker):
    content = write(local, name, 2, refresh_interval=1)
    age(local, name, "2001-01-01", "2001-01-02")
    assert "has no retention" in command(local.url, "journals", "prune", name).err
    # Once the cluster has pruned a journal made later, it has passed this one by.
    write(local, f"{name}-witness", 1, retention=1)
    wait_until(lambda: not begins(local, f"{name}-witness"), what="retention")
    assert read(local, name, 0) == content


def test_the_cluster_applies_retention_by_itself(local, name, newsreel_broker, verify):
    content = write(local, name, 3)
    age(local, name, "26h", "25h", "23h")
    local.apply(JournalSpec(name, fragment=newsreel.FragmentSpec(retention="24h")))
    wait_until(lambda: begins(local, name) == [2000], what="retention")
    assert read(local, name) == content[2000:]
    assert verify(local.url, name) == [("pruned", 0, 2000)]


def test_a_journal_pruned_to_its_head_goes_on_from_there(client, name):
    write(client, name, 2, retention=1)
    wait_until(lambda: not begins(client, name), what="retention")
    client.suspend(name)
    assert client.append(name, b"next").begin == 2000
    assert read(client, name) == b"next"


def test_a_span_in_the_middle(client, name, command):
    content = write(client, name, 5)
    prune = (client.url, "journals", "prune", name, "--begin", 500, "--end", 3500)
    dry = command(*prune, "--dry-run")
    assert read(client, name) == content
    done = command(*prune)
    assert done.out == dry.out
    row = done.out.splitlines()[1].split()
    assert row[:2] + row[-2:] == [name, "2", "1000", "3000"]
    assert begins(client, name) == [0, 3000, 4000]
    with pytest.raises(GapError, match=r"1000 to 3000 .* were pruned"):
        read(client, name)
    assert read(client, name, skip_gaps=True) == content[:1000] + content[3000:]
    assert command(*prune, "-o", "json").out == ""


def test_spans_by_time(local, name, command, newsreel_broker):
    write(local, name, 5, labels={"group": name})
    age(local, name, *(f"2024-01-0{day}T12:00Z" for day in range(1, 6)))
    prune = (local.url, "journals", "prune", "-l", f"group={name}", "-o", "json")
    middle = ("--since", "2024-01-03", "--before", "2024-01-05")
    assert "Add --yes" in command(*prune, *middle, fails=2).err
    assert len(begins(local, name)) == 5
    printed = command(*prune, *middle, "--yes")
    assert [json.loads(line)["begin"] for line in printed.out.splitlines()] == [2000, 3000]
    command(*prune, "--before", "2024-01-02", "--yes")
    assert begins(local, name) == [1000, 4000]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--begin", 0], "no end"),
        (["--since", "1h"], "no end"),
        (["--begin", 2000, "--end", 1000], "Swap them"),
        (["--since", "1h", "--before", "2h"], "later than"),
        (["--before", "2024"], "is not a time"),
        (["--before", ""], "is not a time"),
    ],
)
def test_a_doubtful_span_deletes_nothing(local, name, command, options, complaint):
    write(local, name, 1)
    assert complaint in command(local.url, "journals", "prune", name, *options, fails=2).err
    assert begins(local, name) == [0]


def test_the_ledger_of_ingest_is_kept(local, name, command, tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n")
    command(local.url, "ingest", tmp_path / "a.csv", "--table", name)
    rows, ledger = f"{name}/part=000", f"newsreel-ingest/{name}"
    for journal in (rows, ledger):
        local.flush(journal)
    command(local.url, "journals", "prune", rows, ledger, "--before", "2999-01-01")
    assert (begins(local, rows), begins(local, ledger)[:1]) == ([], [0])


@pytest.mark.parametrize("folder", ["newsreel-ingest", "newsreel-spark"])
def test_bookkeeping_outlasts_retention_and_the_client(local, name, folder):
    kept = f"{folder}/{name}"
    write(local, kept, 1, retention=1)
    write(local, name, 1, retention=2)
    wait_until(lambda: not begins(local, name), what="retention of a younger file")
    with pytest.raises(NotAllowedError, match="is kept"):
        local.prune(kept, end=1000)
    assert begins(local, kept) == [0]
    local.delete(kept)


def test_nan_is_no_time(local, name):
    write(local, name, 1)
    with pytest.raises(InvalidInputError):
        local.prune(name, before=float("nan"))
    assert begins(local, name) == [0]


def test_a_copy_of_the_files_does_not_make_them_young(local, name, newsreel_broker):
    write(local, name, 3)
    age(local, name, "3h", "2h", "1m")
    for file in (newsreel_broker.store / name).iterdir():
        os.utime(file)
    assert [file.begin for file in local.prune(name, before="1h")] == [0, 1000]
    indexes = (newsreel_broker.store / ".newsreel/index" / name).iterdir()
    assert sorted(int(path.name, 16) for path in indexes) == [2000, 3000]


def test_the_files_of_a_transaction_stay_until_it_is_old_too(local, name):
    def numbers():
        targets = (functools.partial(seek, offset=0), seek)
        return [inner(local).call(target, name).number for target in targets]

    local.apply(JournalSpec(name))
    first = local.append(name, b"{}\n{}\n").end
    local.flush(name)
    with local.publisher(f"name={name}") as publisher, publisher.transaction():
        publisher.publish({"n": 1})
        publisher.flush()
        local.flush(name)
        assert [file.end for file in local.prune(name, end=1 << 40)] == [first]
        publisher.publish({"n": 2})
        publisher.flush()
        local.flush(name)
        before_its_ack = time.time()
    local.flush(name)
    assert local.prune(name, before=before_its_ack) == []
    assert numbers() == [2, 4]
    assert len(local.prune(name, before=time.time())) == 3
    assert numbers() == [4, 4]


def test_many_pages_with_copies_and_overlaps(local, name, newsreel_broker):
    count = FRAGMENTS_PER_PAGE + 10
    write(local, name, 1, 2 * count)
    for begin in range(count):
        for postfix in ("", "copy")[: 1 + (begin >= FRAGMENTS_PER_PAGE - 3)]:
            path = fragment_path(name, postfix, begin, begin + 1, "0" * 40, Codec.NONE)
            (newsreel_broker.store / path).parent.mkdir(exist_ok=True)
            (newsreel_broker.store / path).touch()
    paths = sorted(file.path for file in list_fragments(local.journal(name).stores, name))
    for dry_run in (True, False):
        assert len(begins(local, name)) == len(paths)
        gone = local.prune(name, end=2 * count, dry_run=dry_run)
        assert sorted(file.path for file in gone) == paths
    assert begins(local, name) == []


def test_times():
    noon = datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC).timestamp()
    for text in ("2024-01-31T12:00:00Z", "2024-01-31 12:00", " 2024-01-31t13:00+01:00"):
        assert parse_time(text) == noon
    assert parse_time("1h30m") == pytest.approx(time.time() - 5400, abs=60)
    for text in ("-1h", "1706702400", "31/01/2024", "2024-02-30", "yesterday", "5x"):
        with pytest.raises(InvalidInputError, match="is not a time"):
            parse_time(text)


def test_python_takes_times_as_the_commands_do(local, name, newsreel_broker):
    local.apply(JournalSpec(name, {"content-type": "application/x-ndjson"}))
    ends = []
    for number in range(3):
        ends.append(local.append(name, b'{"n":%d}\n' % number).end)
        local.flush(name)
    age(local, name, "2001-01-01", "48h", "1h")

    with newsreel.connect(newsreel_broker.store.as_uri() + "/") as lake:
        assert [lake.offset_at(name, text) for text in ("2001-01-02", "36h")] == ends[:2]
        for start, numbers in {"2001-01-02": [1, 2], "36h": [2], "head": []}.items():
            messages = lake.subscribe(f"name={name}", start=start, follow=False)
            assert [message.value["n"] for message in messages] == numbers
    assert [file.end for file in local.prune(name, before="36h")] == ends[:2]
