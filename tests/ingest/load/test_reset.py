"""A reset clears registers and leaves a gap. No row repeats after one unless the user agrees."""

import functools

import pytest

import newsreel
from newsreel.ingest import ingest
from newsreel.ingest.read import csv_table
from newsreel.ingest.read.csv_reader import CsvReader
from newsreel.model.errors import DamagedDataError
from newsreel.tables.making import ensure_table
from newsreel.testing import BrokerProcess, wait_until
from tests.support.journals import spool_files


class InterruptError(Exception):
    pass


def interrupt(step, done, total):
    if step.startswith("Appending") and done > total // 2:
        raise InterruptError


def load(client, table, path, progress=None, **options):
    return ingest(client, path, table, progress=progress, **options)


def numbers(path, begin, end):
    path.write_text("n\n" + "".join(f"{n}\n" for n in range(begin, end)))
    return path


def stored(client, table):
    messages = client.subscribe(f"table={table}", follow=False, skip_gaps=True)
    return [message.value["n"] for message in messages]


def test_a_power_cut_and_a_reset_repeat_no_row_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_table, "CsvReader", functools.partial(CsvReader, block_bytes=64))
    old, new = numbers(tmp_path / "old.csv", 0, 100), numbers(tmp_path / "new.csv", 100, 102)
    with BrokerProcess(tmp_path / "data") as broker, newsreel.connect(broker.url) as client:
        with pytest.raises(InterruptError):
            load(client, "cut", old, interrupt)
        load(client, "whole", new)
        load(client, "whole", old, start_over=True)
        names = [journal.name for journal in client.journals()]
        for name in names:
            client.append(name, b"")
        before = stored(client, "cut")
        assert 0 < len(before) < 100
        broker.kill()
        # Without their log, the spools cannot prove where they end.
        for half in (broker.data / "spool").glob("*.wal"):
            half.unlink()
        broker.env = {"_NEWSREEL_BOOT_ID": "after the power cut"}
        broker.start()
        for name in names:
            client.reset_head(name)
        wait_until(lambda: not spool_files(broker))

        for table in ("cut", "whole"):
            with pytest.raises(DamagedDataError, match="--allow-changed once"):
                load(client, table, old)
            # What was started over stays void, though the register that said so is gone.
            assert load(client, table, new, allow_changed=True).added == 2

        report = load(client, "whole", old)
        assert (report.added, report.already_there) == (0, 100)
        assert "has lost bytes" in report.warnings[0]
        assert load(client, "whole", new).warnings == []

        with pytest.raises(DamagedDataError, match=r"rows 1 to 100 .* was reset"):
            load(client, "cut", old)
        assert stored(client, "cut") == [*before, 100, 101]
        load(client, "cut", old, allow_changed=True)
        assert stored(client, "cut") == [*before, 100, 101, *range(100)]


def test_a_table_whose_ledger_is_gone_is_refused(table):
    (name,) = ensure_table(table.client, table.name, {"n": "bigint"}).journal_names
    table.client.append(name, b'{"n":1}\n', set_registers={"ingest/load/0123": "1"})
    with pytest.raises(DamagedDataError, match="is empty"):
        table.load("n\n1\n")
    assert table.column("n") == [1]
    assert table.load("n\n2\n", start_over=True).added == 1
