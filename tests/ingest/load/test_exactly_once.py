"""Reruns, grown files, interruptions and races leave each row once."""

import concurrent.futures
import functools
import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from msgspec.structs import replace

from newsreel.ingest import RefusedFileError
from newsreel.ingest.read import csv_table
from newsreel.ingest.read.csv_reader import CsvReader
from newsreel.model.errors import DamagedDataError, NewerFormatError
from newsreel.tables.making import ensure_table
from newsreel.testing import wait_until


class InterruptError(Exception):
    pass


def numbers(begin, end):
    return "n,k\n" + "".join(f"{n},k{n % 7}\n" for n in range(begin, end))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_table, "CsvReader", functools.partial(CsvReader, block_bytes=64))


class Meddler:
    """A client that calls `action` just before its `at`-th append."""

    def __init__(self, client, at, action):
        self._client, self._left, self._action = client, at, action

    def __getattr__(self, name):
        if name in ("append", "_submit"):
            self._left -= 1
            if self._left == 0:
                self._action()
        return getattr(self._client, name)


def interrupt():
    raise InterruptError


def meddled(table, at, action=interrupt):
    other = type(table)(Meddler(table.client, at, action), table.folder)
    other.name = table.name
    return other


def test_the_same_content_adds_nothing_whatever_its_packing_or_flags(table):
    text = numbers(0, 5)
    table.load(text)
    for content, name, options in [
        (text, "data.csv", {}),
        (gzip.compress(text.encode()), "data.csv.gz", {}),
        (text.replace("\n", "\r\n").encode("utf-16"), "data.csv", {}),
        (text, "data.csv", {"header": False, "partitions": 3}),
        (text, "data.csv", {"allow_changed": True}),
    ]:
        report = table.load(content, name, **options)
        assert report.summary() == f"Added no rows to {table.name}; 5 rows already ingested."
    assert table.column("n") == list(range(5))


def test_equal_rows_within_a_file_are_all_kept(table):
    table.load("n\n1\n1\n")
    table.load("n\n1\n1\n1\n")
    assert table.column("n") == [1, 1, 1]


def as_parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


WRITERS = {
    "a.csv": lambda rows: numbers(0, len(rows)),
    "unended.csv": lambda rows: numbers(0, len(rows)).rstrip(),
    "a.csv.gz": lambda rows: gzip.compress(numbers(0, len(rows)).encode()),
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "a.json": lambda rows: json.dumps({"count": len(rows), "rows": rows}, indent=1),
    "a.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_grown_file_adds_only_its_new_rows(table, name):
    before = 0
    for count in (1, 3, 10):
        report = table.load(WRITERS[name]([{"n": n} for n in range(count)]), name)
        assert (report.added, report.already_there) == (count - before, before)
        assert report.files[0].warnings == []
        before = count
    assert table.column("n") == list(range(10))


@pytest.mark.parametrize("changed", ["n\n1\n9\n3\n4\n", "n\n1\n2\n"])
def test_an_edited_or_shortened_file_needs_consent(table, changed):
    table.load("n\n1\n2\n3\n")
    assert "--repeats add" in str(table.refuse(changed))
    for _ in range(2):
        table.load(changed, allow_changed=True)
    assert table.column("n") == [1, 2, 3, *map(int, changed.split()[1:])]


def test_new_content_under_an_old_name_is_new(table):
    table.load(numbers(0, 3))
    table.load(numbers(3, 5))
    assert table.column("n") == list(range(5))


def test_a_grown_file_read_with_other_flags_is_refused(table):
    table.load("a,b\nunit,unit\nx,y\n")
    error = table.refuse("a,b\nunit,unit\nx,y\nz,w\n", units_rows=1)
    assert "flags of that run" in str(error)


@pytest.mark.usefixtures("small_blocks")
def test_an_interruption_before_every_append(table):
    text = numbers(0, 30).replace("\n17,", "\n17,too,")
    for at in range(1, 100):
        table.name += "x"
        flags = {"key": "k", "partitions": 2, "bad_rows": f"{table.name}_bad"}
        try:
            meddled(table, at).load(text, **flags)
            break
        except InterruptError:
            table.load(text, **flags)
        assert sorted(table.column("n")) == [n for n in range(30) if n != 17]
        assert len(table.rows(flags["bad_rows"])) == 1
    assert 8 < at < 99


@pytest.mark.usefixtures("small_blocks")
def test_other_flags_another_file_and_growth_after_an_interruption(table):
    with pytest.raises(InterruptError):
        meddled(table, 5).load(numbers(0, 60), partitions=2)
    assert 0 < len(table.rows()) < 60
    other = table.load(numbers(100, 110), "other.csv")
    assert "data.csv into" in other.warnings[0]
    report = table.load(numbers(0, 70), key="n", partitions=3)
    assert "finished with that run's types and key" in report.files[0].warnings[0]
    [warning] = report.warnings
    assert "records no key" in warning
    assert sorted(table.column("n")) == [*range(70), *range(100, 110)]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("at", range(1, 6))
def test_a_stalled_run_that_others_overtook_adds_nothing_twice(table, at):
    def overtake():
        table.load(numbers(0, 40))
        # This clears away the register of the load that the stalled run is at.
        table.load(numbers(40, 45), "next.csv")

    meddled(table, at, overtake).load(numbers(0, 40))
    assert table.column("n") == list(range(45))


@pytest.mark.usefixtures("small_blocks")
def test_runs_at_once(table):
    contents = [numbers(0, 300), numbers(300, 500), numbers(500, 600)]
    paths = [table.write(content, f"{i}.csv") for i, content in enumerate(contents)]
    paths += paths[:1] * 2
    with concurrent.futures.ThreadPoolExecutor(len(paths)) as pool:
        reports = list(pool.map(lambda path: table.ingest(path, key="k", partitions=3), paths))
    assert sorted(table.column("n")) == list(range(600))
    assert sum(report.added for report in reports) == 600


def test_registers_do_not_pile_up(table):
    table.ingest(*(table.write(numbers(n, n + 1), f"{n}.csv") for n in range(20)))
    assert len(table.client.head(f"{table.name}/part=000").registers) == 2


def test_kill_9_at_random_points(table):
    count, pad = 24_000, "x" * 1000
    path = table.write("n,pad\n" + "".join(f"{n},{pad}\n" for n in range(count)))
    command = [sys.executable, "-m", "newsreel", "ingest", path, "--table", table.name]
    command += ["--key", "n", "--partitions", "3", "--broker", table.client.url]
    # So that it cannot finish between two looks, however fast it is.
    schema = {"n": "bigint", "pad": "string"}
    ensure_table(table.client, table.name, schema, partitions=3, max_append_rate=1_000_000)

    def size():
        journals = table.client.journals(f"table={table.name}")
        return sum(table.client.head(journal.name).offset for journal in journals)

    rng, sizes = random.Random(1), [0]
    for _ in range(3):
        goal = sizes[-1] + rng.randrange(1, 2_000_000)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda goal=goal: size() >= goal or process.poll() is not None, 60, "rows")
            process.kill()
        sizes.append(size())
    assert 0 < sizes[1] < count * len(pad)
    table.client.apply(*(replace(spec, max_append_rate=0) for spec in table.specs()))
    table.ingest(path, key="n")
    assert sorted(table.column("n")) == list(range(count))


def test_a_file_that_changes_once_it_was_copied_is_read_as_it_was(table):
    meddled(table, 1, lambda: table.write(numbers(50, 60))).load(numbers(0, 5))
    assert table.column("n") == list(range(5))


def test_a_file_that_is_rewritten_while_it_is_copied_is_refused(table):
    path = table.write(numbers(0, 5))
    with pytest.raises(RefusedFileError, match="changed while it was read"):
        table.ingest(path, progress=lambda *_: table.write(numbers(5, 12)))
    assert table.rows() == []


@pytest.mark.parametrize("options", [{}, {"allow_changed": True}, {"start_over": True}])
def test_a_ledger_of_a_later_version_is_refused_and_left_as_it_is(table, options):
    table.load(numbers(0, 1))
    ledger = f"newsreel-ingest/{table.name}"
    end = table.client.append(ledger, b'{"version": 3}\n').end
    with pytest.raises(NewerFormatError, match=f"{ledger} is an ingest ledger of format version 3"):
        table.load(numbers(1, 2), **options)
    assert (table.client.head(ledger).offset, table.column("n")) == (end, [0])


@pytest.mark.parametrize("damage", [b"oops\n", b'{"version":1,"entry":"finished","id":"\xff"}\n'])
def test_starting_over_gets_past_a_damaged_ledger(table, damage):
    table.load(numbers(0, 2))
    table.client.append(f"newsreel-ingest/{table.name}", damage)
    with pytest.raises(DamagedDataError, match="--start-over"):
        table.load(numbers(0, 2))
    assert table.load(numbers(0, 2), start_over=True).added == 2
    assert table.load(numbers(0, 3)).added == 1
    assert table.column("n") == [0, 1, 0, 1, 2]


def test_an_interrupted_load_of_the_first_release_is_finished_with_its_rounding(table, monkeypatch):
    def stop(*_):
        raise InterruptError

    path = table.write("v\n0.12345678901234567891\n")
    with monkeypatch.context() as patch:
        patch.setattr("newsreel.ingest.load.delivery.Delivery.deliver", stop)
        with pytest.raises(InterruptError):
            table.ingest(path, types={"v": "double"}, round="v")
    ledger = f"newsreel-ingest/{table.name}"
    lines = b"".join(chunk.data for chunk in table.client.read(ledger))
    old = lines.replace(b',"label":"v","rounds":true', b"")
    assert old != lines
    table.client.append(ledger, b'{"entry":"restart","version":1}\n' + old)
    assert table.ingest(path).added == 1
    assert table.column("v") == [0.12345678901234568]


def test_importing_ingest_leaves_pandas_alone_so_that_a_rerun_is_cheap():
    code = "import sys, newsreel.ingest; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
