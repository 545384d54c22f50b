"""Exports as other programs read them, and as release 0.1.0 wrote them."""

import collections
import contextlib
import json
import shutil
import urllib.parse

import duckdb
import pandas
import polars
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from newsreel.export import export
from newsreel.store.backends.folder import FolderStore

MARKER = "__HIVE_DEFAULT_PARTITION__"
TEXTS = [
    *(None, "", " ", "NULL", "null", MARKER, "''", "'NULL'", "%27%27", "None", "NaN", "inf"),
    *("007", "7", "1", "-0", "+1", "1.0", "1e3", "0x1F", "9" * 19, "9" * 50, "\u0663", "20240131"),
    *("true", "True", "2024-01-31", "2024-13-45", "2024-01-31 05:00:00", "05:00:00", "epoch"),
    *("a/b", "a\\b", "a=b", "%41", "A", "a", "%", "%FF", "a+b", "a b", "a ", "a\nb"),
    *(".", "..", ".a", "_a", "a.parquet", "x.crc", "a._COPYING_", "\0", "*", "[a]"),
    *("Oslo", "oslo", "\u00e9", "e\u0301"),
    *("東京", "🙂", "x" * 300, "x" * 300 + "y", "é" * 4000, "/" * 200),
]  # fmt: skip


def _pandas(folder):
    frame = pandas.read_parquet(folder).astype(object)
    return frame.where(frame.notna(), None).to_dict("records")


def _duckdb(folder):
    with duckdb.connect() as db:
        return db.sql(f"FROM '{folder}/**/*.parquet'").to_arrow_table().to_pylist()


READERS = {
    "pandas": _pandas,
    "pyarrow.parquet": lambda folder: pq.read_table(folder).to_pylist(),
    "pyarrow.dataset": lambda folder: pyarrow.dataset.dataset(folder).to_table().to_pylist(),
    "polars": lambda folder: polars.read_parquet(folder).to_dicts(),
    "polars, lazily": lambda folder: polars.scan_parquet(folder).collect().to_dicts(),
    "duckdb": _duckdb,
}
REFUSALS = (pa.ArrowException, polars.exceptions.PolarsError, duckdb.Error)


def counted(rows, columns):
    return collections.Counter(tuple(row[name] for name in columns) for row in rows)


def assert_all_read(folder, rows):
    for reader, read in READERS.items():
        assert counted(read(folder), rows[0]) == counted(rows, rows[0]), reader


def row_files(folder):
    return sorted(f for f in folder.rglob("*.parquet") if f.is_file() and f.stem != "export")


def manifest_file(folder):
    [file] = (folder / ".newsreel").rglob("export.parquet")
    return file


def manifest_of(folder):
    return json.loads(pq.read_metadata(manifest_file(folder)).metadata[b"newsreel.export"])


def publish(client, name, rows):
    with client.publisher(f"table={name}") as publisher:
        for row in rows:
            publisher.publish(row)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(writes, monkeypatch):
    """Yields a list, which is not empty afterwards if the kill came before the block's end."""
    lives, kills = iter(range(writes, -1, -1)), []

    def dying(method):
        def call(*arguments, **options):
            if not next(lives):
                kills.append(method)
                raise Killed
            return method(*arguments, **options)

        return call

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for method in ("put", "delete"):
            patch.setattr(FolderStore, method, dying(getattr(FolderStore, method)))
        yield kills


def export_as_the_first_release(client, name, folder, column=None):
    """In one step, and with its fault: of values that share a folder, the last keeps its rows."""
    export(client, name, folder)
    [file], manifest = row_files(folder), manifest_of(folder)["value"]
    rows = pq.ParquetFile(file).read()
    rows = pa.table(rows.columns, names=rows.column_names)
    shutil.rmtree(folder)
    groups = collections.defaultdict(list)
    for place, row in enumerate(rows.to_pylist()):
        value = row.get(column) or ""
        groups["" if value == MARKER and manifest["latest_per"] else value].append(place)
    files = {}
    for value, places in groups.items():
        label = urllib.parse.quote(value) or MARKER
        files[f"{column}={label}/{file.name}" if column else file.name] = rows.take(places)
    for path, part in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(part, folder / path)
    kept = ("table", "latest_per", "schema", "position", "steps")
    value = {field: manifest[field] for field in kept}
    value |= {"partition_by": [column] if column else [], "files": list(files)}
    (folder / ".newsreel").mkdir()
    (folder / ".newsreel/export.json").write_text(json.dumps({"version": 1, "value": value}))
