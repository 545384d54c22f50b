"""The files of an export.

Its manifest lists them and says how far the table has been read. Replacing that is the
commit point. A file of ours that it does not list was left by a killed export, and is deleted
before any other is written, so no reader ever sees a row twice.
"""

import itertools
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from newsreel.formats.arrow.types import to_arrow_schema
from newsreel.lake.export import parquet
from newsreel.lake.export.manifest import FOOTER_KEY, Manifest, is_manifest
from newsreel.lake.export.partitions import NULL_LABEL, folder_of
from newsreel.model import envelope
from newsreel.model.errors import StoreError
from newsreel.store.base import Store, in_blocks

LATEST_STEM = "latest"
_FOLDERS = "(?:[^/]+=[^/]+/)*"
_ROWS = re.compile(
    rf"{_FOLDERS}(?P<stem>{LATEST_STEM}|rows-\d+-[0-9a-f]{{8}})(?P<tag>-[0-9a-f]{{32}})?\.parquet"
)
# Gives readers the columns of an export that has no rows.
_EMPTY = "empty.parquet"
# Is no Parquet, so that readers fail, naming it, while the files would give a wrong answer.
_BARRIER = "being-rewritten-wait-or-export-again.parquet"


class ExportFolder:
    """Use it within `exclusive`, whose `check_claim` it takes."""

    def __init__(self, store: Store, check_claim: Callable[[], None]) -> None:
        self._store = store
        self._check_claim = check_claim
        self._run = secrets.token_hex(4)
        self._present = {_identity(blob.path): blob.path for blob in store.list("")}

    def has(self, path: str) -> bool:
        return _identity(path) in self._present

    def has_rows(self) -> bool:
        return any(map(_ROWS.fullmatch, self._present.values()))

    def commit(self, manifest: Manifest) -> None:
        footer = {FOOTER_KEY: envelope.encode(manifest)}
        self._put(manifest.path, parquet.encode(_no_rows(manifest), manifest.folder_keys, footer))
        self.tidy(manifest)

    def tidy(self, manifest: Manifest) -> None:
        """Leave only the files that this committed manifest calls for, and any barrier."""
        kept = [manifest.path, *manifest.files]
        if not manifest.is_version_1 and not any(map(self.has, manifest.files)):
            kept.append(_null_folder(manifest.folder_keys) + _EMPTY)
            self.write(kept[-1], _no_rows(manifest), manifest.folder_keys)
        others = (self._present[each] for each in self._present.keys() - map(_identity, kept))
        self._delete(p for p in others if is_manifest(p) or _ROWS.fullmatch(p) or _is(_EMPTY, p))

    def bar_readers(self, folder_keys: Sequence[str]) -> None:
        self._put(_null_folder(folder_keys) + _BARRIER, b"`newsreel tables export` removes this.\n")

    def admit_readers(self) -> None:
        self._delete(path for path in self._present.values() if _is(_BARRIER, path))

    def new_stem(self, step: int) -> str:
        """No other run has used it, so none that is slow to stop can replace or delete it."""
        return f"rows-{step:08d}-{self._run}"

    def read(self, path: str) -> Any:
        data = b"".join(self._store.get(self._present[_identity(path)]))
        try:
            return pq.ParquetFile(pa.BufferReader(data)).read()
        except (pa.ArrowException, OSError) as error:
            raise StoreError(
                f"{path!r} in {self._store.url} is damaged: {error}. Export again with --rebuild."
            ) from None

    def write(self, path: str, rows: Any, folder_keys: Sequence[str]) -> None:
        self._put(path, parquet.encode(rows, folder_keys))

    def _put(self, path: str, data: bytes) -> None:
        self._check_claim()
        path = self._present.get(_identity(path), path)
        self._store.put(path, in_blocks([data]))
        self._present[_identity(path)] = path

    def _delete(self, paths: Iterable[str]) -> None:
        for path in sorted(paths):
            self._check_claim()
            self._store.delete(path)
            del self._present[_identity(path)]


def stem_of(path: str) -> str:
    match = _ROWS.fullmatch(path)
    assert match, path
    return match["stem"]


def _identity(path: str) -> str:
    """A file system may list a folder in another case or normal form than it was asked for."""
    match = _ROWS.fullmatch(path)
    if match and match["tag"]:
        return re.sub("=[^/]*", "", unicodedata.normalize("NFC", path))
    return path


def _is(name: str, path: str) -> bool:
    return bool(re.fullmatch(_FOLDERS + re.escape(name), path))


def _null_folder(folder_keys: Sequence[str]) -> str:
    return folder_of(folder_keys, itertools.repeat(NULL_LABEL))


def _no_rows(manifest: Manifest) -> Any:
    return to_arrow_schema(manifest.schema).empty_table()
