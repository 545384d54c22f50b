"""Making a checkpoint that Spark keeps in a folder outlast a power cut.

Spark syncs nothing, so a cut can leave any of its newest files empty or missing. Before each batch
is written, the new files are synced, and then a list of all. The next run first removes what is not
on that list, and so goes on from the last batch that the sink can have committed.
"""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from newsreel.model.errors import StoreError
from newsreel.model.formats import PIPELINE_CHECKPOINT
from newsreel.spark.jvm.checkpoint import last_batch_begun
from newsreel.store.backends.folder import sync_path

_LIST = ".synced"
# Syncs that come together share the file system's commit.
_SYNCS_AT_ONCE = 8


class _List(msgspec.Struct):
    version: int
    files: list[str] = []


class SyncedFolder:
    """Make it under the table's lock. `committed` is the table's last batch, or -1."""

    def __init__(self, folder: Path, committed: int) -> None:
        self.folder = folder
        # A batch's callback can outlive its query.
        self._lock = threading.Lock()
        self._synced: dict[str, int] = {}
        if (listed := self._listed(committed)) is not None:
            self._remove_all_but(listed)
            self._synced = self._listing()
        else:
            self.save()

    def save(self) -> None:
        with self._lock:
            try:
                if (listing := self._listing()) != self._synced:
                    self._sync([name for name, _ in listing.items() - self._synced.items()])
                    self._write_list(sorted(listing))
                    self._synced = listing
            except OSError as error:
                raise StoreError(
                    f"cannot sync the checkpoint in {self.folder}: {error.strerror}. "
                    "Check the folder, and that its disk has room."
                ) from error

    def _listed(self, committed: int) -> set[str] | None:
        """None if the table has batches that no list knows of, as when 0.1.0 wrote them."""
        try:
            found = msgspec.json.decode((self.folder / _LIST).read_bytes(), type=_List)
        except (FileNotFoundError, msgspec.DecodeError):
            found = _List(PIPELINE_CHECKPOINT.version)
        PIPELINE_CHECKPOINT.check(found.version, str(self.folder))
        return set(found.files) if last_batch_begun(found.files) >= committed else None

    def _remove_all_but(self, listed: set[str]) -> None:
        for name in self._listing().keys() - listed:
            (self.folder / name).unlink()
        for folder, _, _ in os.walk(self.folder, topdown=False):
            if not os.listdir(folder) and folder != str(self.folder):
                os.rmdir(folder)

    def _listing(self) -> dict[str, int]:
        """When each file last changed. Spark's hidden checksums count, since it trusts them."""
        found = {}
        for folder, _, names in os.walk(self.folder):
            inside = f"{folder}/"[len(str(self.folder)) + 1 :]
            for name in names:
                # Spark removes the files of old batches in the background.
                with contextlib.suppress(FileNotFoundError):
                    if not name.startswith(_LIST):
                        found[inside + name] = os.lstat(f"{folder}/{name}").st_ctime_ns
        return found

    def _sync(self, names: list[str]) -> None:
        def sync(path: Path) -> None:
            with contextlib.suppress(FileNotFoundError):
                sync_path(path)

        paths = {self.folder / path for name in names for path in (Path(name), *Path(name).parents)}
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(sync, paths))
        if not self._synced:
            # A folder above that is not ours to read is not one that this run made.
            with contextlib.suppress(PermissionError):
                for parent in self.folder.parents:
                    if parent.stat().st_dev == self.folder.stat().st_dev:
                        sync_path(parent)

    def _write_list(self, names: list[str]) -> None:
        draft = self.folder / f"{_LIST}.new"
        draft.write_bytes(msgspec.json.encode(_List(PIPELINE_CHECKPOINT.version, names)))
        sync_path(draft)
        draft.replace(self.folder / _LIST)
        sync_path(self.folder)
