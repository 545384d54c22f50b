"""Exports of release 0.1.0, and others whose folders need new keys. tests/system has a real one."""

import itertools
import shutil

import pytest

from newsreel.export import export
from newsreel.model.errors import ConflictError
from newsreel.tables.latest import latest_label
from newsreel.tables.making import ensure_table
from tests.lake.export.exports import (
    MARKER,
    READERS,
    REFUSALS,
    assert_all_read,
    counted,
    export_as_the_first_release,
    killed_after,
    publish,
)

SCHEMA = {"id": "bigint", "p": "string"}


def rows_of(*texts):
    return [{"id": id, "p": text} for id, text in enumerate(texts)]


def prune(client, journal):
    client.flush(journal)
    client.prune(journal, end=client.head(journal).offset)


@pytest.mark.parametrize(("column", "latest"), [(None, False), ("p", False), ("p", True)])
def test_an_old_export_is_carried_on_wherever_it_is_killed(
    local, name, tmp_path, monkeypatch, column, latest
):
    labels = latest_label(["p"]) if latest else {}
    [journal] = ensure_table(local, name, SCHEMA, labels=labels).journal_names
    rows = [*rows_of(None, "", MARKER if latest else "007"), {"id": None, "p": "a"}]
    publish(local, name, rows)
    export_as_the_first_release(local, name, tmp_path / "old", column)
    prune(local, journal)
    publish(local, name, new := [{"id": 2**53 + 1, "p": "A"}])
    for writes in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(writes))
        with killed_after(writes, monkeypatch) as kills:
            export(local, name, out)
        for reader in ("pyarrow.dataset", "duckdb"):
            try:
                ids = counted(READERS[reader](out), ["id"])
            except REFUSALS:
                assert column
            else:
                assert counted(rows, ["id"]) <= ids <= counted(rows + new, ["id"])
        export(local, name, out)
        assert_all_read(out, rows + new)
        assert not list(out.glob("p=*"))
        if not kills:
            break
    assert writes > 3


@pytest.mark.parametrize("texts", [(None, "", MARKER), (MARKER, MARKER, None)])
def test_an_old_export_that_lost_rows_asks_for_a_rebuild(local, name, out, texts):
    ensure_table(local, name, SCHEMA)
    publish(local, name, rows := rows_of(*texts, "x"))
    export_as_the_first_release(local, name, out, "p")
    publish(local, name, new := rows_of(None, MARKER))
    for _ in range(2):
        with pytest.raises(ConflictError, match=r"lacks 2 of the table's rows.*--rebuild"):
            export(local, name, out)
    export(local, name, out, rebuild=True)
    assert_all_read(out, rows + new)
    assert (out / "p_part=x").is_dir()


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_marker_that_overwrote_nothing_is_no_loss(local, name, out, caplog, is_pruned):
    [journal] = ensure_table(local, name, SCHEMA).journal_names
    publish(local, name, rows := rows_of(MARKER, "x"))
    export_as_the_first_release(local, name, out, "p")
    if is_pruned:
        prune(local, journal)
    publish(local, name, new := rows_of(None))
    assert export(local, name, out).moved == 2
    assert_all_read(out, rows + new)
    assert ("cannot be checked" in caplog.text) == is_pruned


def test_folders_give_way_to_a_new_column(command, local, name, out):
    [journal] = ensure_table(local, name, SCHEMA).journal_names
    publish(local, name, rows := rows_of("a", "b"))
    export(local, name, out, partition_by="p")
    prune(local, journal)
    local.alter_table(name, add={"P_part": "int"})
    publish(local, name, new := [{"id": 2, "p": "a", "P_part": 5}])
    assert "Moved 2 files" in command(local.url, "tables", "export", name, out).err
    assert_all_read(out, [{**row, "P_part": None} for row in rows] + new)
    assert sorted(path.name for path in out.glob("*=*")) == ["p_part_=a", "p_part_=b"]
    assert export(local, name, out).moved == 0
