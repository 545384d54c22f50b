"""The record of an export, kept in the footer of a Parquet file with no rows.

polars reads every file in a folder, hidden or not, and DuckDB every one named `*.parquet`. To both,
this is one more file of the export, with the same columns and folder keys as the rest.
"""

import itertools
import re
from typing import ClassVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from newsreel.lake.export.partitions import HIVE_NULL, folder_of
from newsreel.messages.position import Position
from newsreel.model import envelope
from newsreel.model.errors import DamagedDataError, InvalidInputError
from newsreel.model.formats import EXPORT
from newsreel.model.names import RESERVED_FOLDER
from newsreel.model.schema import Schema
from newsreel.store.base import Store

FOOTER_KEY = b"newsreel.export"
_VERSION_1_PATH = f"{RESERVED_FOLDER}/export.json"
_PATH = re.compile(rf"{re.escape(RESERVED_FOLDER)}/([^/]+={HIVE_NULL}/)*export\.parquet")


class Manifest(msgspec.Struct):
    """`position` is a subscription's, and `steps` counts the commits that added rows.

    While `is_rewriting`, some files may have other columns than `schema`. New `folder_keys` give
    it a new path, and if a kill leaves both, the later `generation` counts. Version 1, which is
    generation 0, had no `table_id`, `field_ids` or `folder_keys`.
    """

    _format: ClassVar = EXPORT
    _record_version: ClassVar = EXPORT.version

    table: str
    partition_by: list[str]
    latest_per: list[str] | None
    schema: Schema
    position: str | None = None
    steps: int = 0
    files: list[str] = []
    table_id: str = ""
    field_ids: dict[str, int] = {}
    is_rewriting: bool = False
    folder_keys: list[str] = []
    generation: int = 0

    @property
    def is_version_1(self) -> bool:
        return self.generation == 0

    @property
    def path(self) -> str:
        if self.is_version_1:
            return _VERSION_1_PATH
        # A null takes no part in the engines' guess of a key's type.
        folder = folder_of(self.folder_keys, itertools.repeat(HIVE_NULL))
        return f"{RESERVED_FOLDER}/{folder}export.parquet"

    def start(self) -> Position | None:
        return Position.from_json(self.position) if self.position else None


def is_manifest(path: str) -> bool:
    return path == _VERSION_1_PATH or bool(_PATH.fullmatch(path))


def read_manifest(store: Store) -> Manifest | None:
    paths = [blob.path for blob in store.list(f"{RESERVED_FOLDER}/") if is_manifest(blob.path)]
    found = (_read(store, path) for path in paths)
    return max(found, key=lambda manifest: manifest.generation, default=None)


def _read(store: Store, path: str) -> Manifest:
    where, data = f"{path} in {store.url}", b"".join(store.get(path))
    try:
        if path != _VERSION_1_PATH:
            data = (pq.read_metadata(pa.BufferReader(data)).metadata or {}).get(FOOTER_KEY, b"")
        manifest = envelope.decode(data, Manifest, where)
        manifest.start()
    except (DamagedDataError, InvalidInputError, pa.ArrowException, OSError) as error:
        raise DamagedDataError(
            f"{where} is damaged, so nothing says which rows are exported. "
            "Restore it, or export them all again with --rebuild."
        ) from error
    return manifest
