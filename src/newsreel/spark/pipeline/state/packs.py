"""Keeping a query's checkpoint in a store that Spark cannot write to, such as a bucket.

Spark works in a scratch folder. Before each batch is written, the files that are new there go to
the store as one zip file, a pack, whose manifest says which pack holds each file of the folder.
A register of the commit log then names that pack. So the saved checkpoint changes in one step,
and always has the offsets of the last batch that the sink can have committed.

In a folder Spark works on loose files (`in_place`). A copied store may hold both forms. While the
register names a pack, that is the checkpoint, and any loose files are older. Whoever turns one form
into the other writes it whole, then changes the register, and only then deletes the old form.
"""

import contextlib
import secrets
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import msgspec

from newsreel.model.errors import BlobNotFoundError, StoreError
from newsreel.model.formats import PIPELINE_CHECKPOINT
from newsreel.spark.errors import CheckpointError
from newsreel.spark.sink.commit_log import CommitLog
from newsreel.store.backends.folder import sync_path
from newsreel.store.base import PIECE_BYTES, Store, check_path

SAVED = "checkpoint"
PACK_SUFFIX = ".zip"
_MANIFEST = ".manifest"
# Loose files are small and may be thousands.
_REQUESTS_AT_ONCE = 8

# The size and modification time of each file, by its path in the folder.
_Listing: TypeAlias = dict[str, tuple[int, int]]


class _Manifest(msgspec.Struct):
    version: int
    packs: dict[str, str] = {}


class SavedCheckpoint:
    """Making one takes the log over from any other run, which can then save and commit no more."""

    def __init__(self, store: Store, prefix: str, log: CommitLog) -> None:
        self._store = store
        self._prefix = prefix
        self._log = log
        # Listed before the claim, so that no pack of a later run is ever taken for a leftover.
        self._held = {blob.path.removeprefix(prefix) for blob in store.list(prefix)}
        log.claim()
        self._folder: Path | None = None
        self._saved: _Listing = {}
        self._packs: dict[str, str] = {}
        # A batch's callback can outlive its query, and must not save a folder that is half gone.
        self._lock = threading.Lock()

    def folder(self, loose: str) -> Path:
        """Where Spark is to work. The first call fills it from the packs, or else from `loose`."""
        if self._folder is None:
            folder = Path(tempfile.mkdtemp(prefix="newsreel-checkpoint-"))
            try:
                if (latest := self._log.registers().get(SAVED)) is None:
                    self._fetch_loose(loose, folder)
                else:
                    self._unpack(latest, folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
            self._folder, self._saved = folder, _listing(folder)
        return self._folder

    def move_to(self, folder: Path) -> None:
        """Replace `folder` with what the packs hold, and make it the checkpoint in their place."""
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir()
        self._unpack(self._log.registers()[SAVED], folder)
        for path in (*folder.rglob("*"), folder, folder.parent):
            sync_path(path)
        self._log.set_registers({SAVED: None})
        self._delete_all_but({name for name in self._held if not name.endswith(PACK_SUFFIX)})

    def save(self) -> None:
        with self._lock:
            if self._folder is None:
                raise CheckpointError("the run has ended, so this batch is not written.")
            if (listing := _listing(self._folder)) == self._saved:
                return
            name = secrets.token_hex(16) + PACK_SUFFIX
            packs = self._put(self._folder, name, listing)
            self._log.set_registers({SAVED: name})
            self._saved, self._packs = listing, packs
            self._delete_all_but({name, *packs.values()})

    def close(self) -> None:
        with self._lock:
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._folder = None

    def _put(self, folder: Path, name: str, listing: _Listing) -> dict[str, str]:
        packs = {
            path: pack
            for path, pack in self._packs.items()
            if path in listing and listing[path] == self._saved[path]
        }
        with tempfile.TemporaryFile() as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as pack:
                for path in listing.keys() - packs.keys():
                    # Spark removes the files of old batches in the background.
                    with contextlib.suppress(FileNotFoundError):
                        pack.write(folder / path, path)
                        packs[path] = name
                pack.writestr(
                    _MANIFEST, msgspec.json.encode(_Manifest(PIPELINE_CHECKPOINT.version, packs))
                )
            file.seek(0)
            self._store.put(self._prefix + name, iter(lambda: file.read(PIECE_BYTES), b""))
        return packs

    def _delete_all_but(self, needed: Collection[str]) -> None:
        def delete(name: str) -> None:
            with contextlib.suppress(StoreError):  # The next run tries again.
                self._store.delete(self._prefix + name)

        _for_each(delete, self._held - set(needed))
        self._held = set(needed)

    def _fetch_loose(self, loose: str, folder: Path) -> None:
        def fetch(name: str) -> None:
            target = folder / check_path(name.removeprefix(f"{loose}/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                file.writelines(self._store.get(self._prefix + name))

        # Hidden files are left, as `_listing` leaves them.
        _for_each(fetch, [n for n in self._held if n.startswith(f"{loose}/") and "/." not in n])

    def _unpack(self, latest: str, folder: Path) -> None:
        with self._open(latest) as pack:
            fields = msgspec.json.decode(pack.read(_MANIFEST))
            PIPELINE_CHECKPOINT.check(fields["version"], self._describe(latest))
            self._packs = msgspec.convert(fields, _Manifest).packs
        for name in set(self._packs.values()):
            with self._open(name) as pack:
                paths = [path for path, holder in self._packs.items() if holder == name]
                pack.extractall(folder, map(check_path, paths))

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[zipfile.ZipFile]:
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(self._store.get(self._prefix + name))
                with zipfile.ZipFile(file) as pack:
                    yield pack
        except (BlobNotFoundError, KeyError, msgspec.DecodeError, zipfile.BadZipFile, zlib.error):
            raise CheckpointError(
                f"{self._describe(name)} is missing or damaged, so going on would repeat rows. "
                "Restore it, or `--rebuild` the table."
            ) from None

    def _describe(self, name: str) -> str:
        return f"the checkpoint's file {self._prefix + name!r} in {self._store.url}"


def _for_each(request: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, names))


def _listing(folder: Path) -> _Listing:
    """All but the hidden files, which are half written or the local file system's checksums."""
    found = {}
    for path in folder.rglob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                status = path.stat()
                found[path.relative_to(folder).as_posix()] = (status.st_size, status.st_mtime_ns)
    return found
