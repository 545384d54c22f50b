"""What `--keep` may keep, and when a rebuild asks first."""

import io

import pytest
import typer

from newsreel.spark.sink.commit_log import CommitLog
from tests.spark.support import (
    alter_table,
    ids,
    lines,
    make_table,
    publish,
    read_table,
    remake,
    store,
)

UNFIT = "meant something else than the query needs now"


def test_state_is_kept_only_where_it_means_the_same(run, spark, client, name):
    def total(values):
        return f'"@out": {{sql: "SELECT k, {values} FROM @ GROUP BY k"}}'

    def keep(values, **how):
        return run(total(values), "--keep", "@out", "--dry-run", **how)

    out, sums = f"{name}out", "sum(a) x, sum(b) y"
    make_table(client, name, {"k": "string", "a": "bigint", "b": "bigint"})
    publish(client, name, [{"k": "p", "a": 10, "b": 1}, {"k": "p", "a": 20, "b": 2}])
    run(total(sums))
    refusal = run(total("max(a) x, sum(b) y"), fails=True)
    assert "--rebuild @out" in refusal
    assert "--keep" not in refusal
    assert UNFIT in keep("sum(a) y, sum(b) x", fails=True)
    spark.conf.set("spark.sql.ansi.enabled", "false")
    try:
        assert "spark.sql.ansi.enabled=false. The state" in keep(sums, fails=True)
    finally:
        spark.conf.unset("spark.sql.ansi.enabled")

    # As release 0.1.0 left it.
    log = CommitLog(client, f"pipelines/{out}")
    log.set_registers(dict.fromkeys(["fingerprint", "fingerprinted-by", "code", "settings"]))
    assert "nothing shows that it still fits" in keep("max(a) x, sum(b) y", fails=True)
    assert run(total(sums), "--keep", "@out") == ["@out 0 0"]

    alter_table(client, name, rename={"a": "c"}, add={"a": "bigint"})
    alter_table(client, out, rename={"x": "z"})
    publish(client, name, [{"k": "p", "c": 5, "b": 4, "a": 1000}])
    assert UNFIT in keep("sum(a) z, sum(b) y", fails=True)
    assert run(total("sum(c) z, sum(b) y"), "--keep", "@out") == ["@out 1 1"]
    assert read_table(client, out) == [{"k": "p", "z": 35, "y": 7}]


@pytest.mark.long
def test_a_deduplication_keeps_its_keys_under_another_filter(run, client, name, newsreel_broker):
    tables = '"@out": {sql: SELECT * FROM @ WHERE id < %d, deduplicate: id}'
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2, 3]))
    run(tables % 2)
    # As a crash leaves it. Under the new filter, that batch would note a 2 that it never wrote.
    [finished] = newsreel_broker.store.glob(f".newsreel/checkpoints/{name}out/*/commits/0")
    finished.unlink()
    finished.with_name(".0.crc").unlink(missing_ok=True)
    assert "Run it once as it was" in run(tables % 4, "--keep", "@out", fails=True)
    assert run(tables % 2) == ["@out 0 0"]

    client.append(journal, lines([1, 2, 2, 4]))
    assert "`--keep @out`" in run(tables % 4, fails=True)
    run(tables % 4, "--keep", "@out")
    assert ids(read_table(client, f"{name}out")) == [1, 2]


@pytest.mark.long
def test_a_function_changes_with_its_imports_and_its_environment(
    run, client, name, tmp_path, monkeypatch
):
    tables = '"@out": {python: "steps.py:once"}'
    helper = tmp_path / f"{name}_helper.py"
    helper.write_text("def odd(id): return id % 2\n")
    (tmp_path / "steps.py").write_text(
        f"import os\nfrom {helper.stem} import odd\n"
        f"def once({name}):\n"
        f"    rows = {name}.withColumn('id', {name}.id + int(os.environ['SHIFT']))\n"
        "    return rows.withColumn('odd', odd(rows.id)).dropDuplicates(['odd'])\n"
    )
    monkeypatch.setenv("SHIFT", "0")
    client.append(make_table(client, name)[0], lines([1]))
    run(tables)
    monkeypatch.setenv("SHIFT", "1")
    assert "a value that it takes from outside" in run(tables, fails=True)
    monkeypatch.setenv("SHIFT", "0")
    helper.write_text("def odd(id): return id % 3\n")
    assert "code that the function of '@out' imports or uses has changed" in run(tables, fails=True)


def test_a_rebuild_that_would_lose_rows_asks_first(run, client, name, monkeypatch):
    tables = """
        "@out": {from: "@", sql: SELECT id FROM @ JOIN @wanted USING (id)}
        "@copy": {sql: SELECT * FROM @out}
    """
    rebuild = (tables, "--rebuild", "@out")
    [journal], [wanted] = make_table(client, name), make_table(client, f"{name}wanted")
    zeroth, first, _ = store(client, journal, lines([0]), lines([1]), lines([2]))
    client.prune(journal, end=zeroth.end)
    client.append(wanted, lines([1, 2]))
    run(tables)

    # What was gone before the first build is no loss.
    client.append(remake(client, f"{name}wanted")[0], lines([1, 2]))
    assert "'@wanted' was deleted and made again, and the rows" in run(tables, fails=True)
    assert "because '@wanted' was deleted and made again.\n" in run(*rebuild, fails=2)
    assert run(tables, "--keep", "@out") == ["@out 0 0", "@copy 0 0"]

    client.prune(journal, end=first.end)
    refusal = run(*rebuild, fails=2)
    for table in ("@out", "@copy"):
        assert f"Rebuilding {table} loses rows, because part of '@' has been pruned.\n" in refusal
    assert "--yes" in refusal
    with monkeypatch.context() as terminal:
        terminal.setattr(io, "TextIOWrapper", _Terminal)
        terminal.setattr(typer, "confirm", _decline)
        run(*rebuild, fails=True)
    assert ids(read_table(client, f"{name}copy")) == [1, 2]


@pytest.mark.long
def test_so_does_one_whose_rows_are_all_still_in_its_state(run, client, name):
    tables = """
        "@out":
          sql: SELECT window.start FROM @ GROUP BY window(t, '1 day')
          watermark: {t: 1h}
          emit: final
    """
    [journal] = make_table(client, name, {"t": "timestamp"})
    first, _ = store(client, journal, *[b'{"t":"2024-01-01T10:00:00Z"}\n'] * 2)
    assert run(tables) == ["@out 2 0"]
    client.prune(journal, end=first.end)
    assert "Rebuilding @out loses rows" in run(tables, "--rebuild", "@out", fails=2)


class _Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def _decline(*_, **__):
    raise typer.Abort


@pytest.mark.long
def test_files_that_are_gone_are_lost_only_with_their_table(run, client, name, tmp_path):
    tables = '"@": {files: "*.csv"}\n"@out": {sql: SELECT * FROM @}'
    for id in (1, 2):
        (tmp_path / f"{id}.csv").write_text(f"id\n{id}\n")
    run(tables)
    (tmp_path / "1.csv").unlink()
    assert run(tables, "--rebuild", "@out") == ["@ 0 0", "@out 2 2"]
    client.delete(f"{name}/part=000")
    assert "because '@' has been deleted" in run(tables, "--rebuild", "@out", fails=2)
    assert client.journals(f"table={name}") == []
    assert run(tables, "--rebuild", "@out", "--yes") == ["@ 1 1", "@out 1 1"]
    assert ids(read_table(client, f"{name}out")) == [2]


def test_other_options_for_files_that_were_read_need_the_users_word(run, client, name, tmp_path):
    def months(order, *flags):
        run(tables.replace("ORDER", order), *flags)
        return sorted(row["day"].month for row in read_table(client, name))

    tables = '"@": {files: "*.csv", options: {date_order: ORDER}}'
    (tmp_path / "1.csv").write_text("day\n01/02/2024\n")
    assert months("dmy") == [2]
    assert "`--keep @`" in run(tables.replace("ORDER", "mdy"), fails=True)
    (tmp_path / "2.csv").write_text("day\n03/04/2024\n")
    assert months("mdy", "--keep", "@") == [2, 3]
    assert months("mdy, max_size: 1GiB") == [2, 3]
    client.delete(f"{name}/part=000")
    assert months("dmy") == [2, 4]


@pytest.mark.long
def test_skipping_input_that_was_pruned_unread_names_it(run, client, name, caplog):
    tables = '"@out": {sql: SELECT * FROM @, skip_gaps: true}'
    [journal] = make_table(client, name)
    store(client, journal, lines([1]))
    run(tables)
    _, unread, _ = store(client, journal, lines([2]), lines([3]))
    client.prune(journal, end=unread.end)
    assert run(tables) == ["@out 1 1"]
    assert f"offsets 9 to 18 of '{journal}' were pruned before the query read them" in caplog.text
