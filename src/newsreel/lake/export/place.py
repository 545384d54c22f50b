"""Opening the folder or bucket of an export, and keeping it to one writer."""

import contextlib
import fcntl
import hashlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from newsreel.client.blocking import BlockingJournalClient
from newsreel.lake.export.manifest import is_manifest, read_manifest
from newsreel.model import envelope
from newsreel.model.errors import (
    BlobNotFoundError,
    ConflictError,
    DamagedDataError,
    InvalidInputError,
    NotAllowedError,
    StoreError,
)
from newsreel.model.names import RESERVED_FOLDER
from newsreel.model.spec import Change, JournalSpec
from newsreel.store.address import parse_address
from newsreel.store.backends.folder import FolderStore
from newsreel.store.base import PARTIAL_FOLDER, PARTIAL_PREFIX, Store
from newsreel.store.bookkeeping import EXPORT_CLAIMS
from newsreel.store.urls import local_folder, normalise, open_store

_OWNER = "owner"


class _UnnamedUntilWhole(FolderStore):
    """polars refuses a folder that holds a half-written file under any name."""

    def _write(self, partial: Path, pieces: Iterable[bytes]) -> os.stat_result:
        try:
            descriptor = os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):  # Only Linux has such files, and not on NFS.
            return super()._write(partial, pieces)
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(descriptor)
            # With a `dir_fd`, Python calls linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
            return os.fstat(descriptor)


def open_place(destination: str | os.PathLike[str]) -> Store:
    url = normalise(destination)
    folder = local_folder(url)
    return open_store(url) if folder is None else _UnnamedUntilWhole(url, folder)


def check_free(store: Store, columns: Iterable[str]) -> None:
    """Refuse a place that holds anything but an export of ours, before it is locked or claimed."""
    paths = {blob.path for blob in store.list("")}
    others = sorted(path for path in paths if not path.rpartition("/")[2].startswith("."))
    others = [path for path in others if not path.startswith(f"{RESERVED_FOLDER}/")]
    if others and not any(map(is_manifest, paths)):
        raise InvalidInputError(
            f"{store.url} holds {others[0]!r}, and no record of an export. Name an empty folder."
        )
    if not any(map(is_manifest, paths)):
        _check_hides_none(store.url, columns)
    # Only a newer format counts here. The rest is judged under the lock.
    with contextlib.suppress(DamagedDataError, BlobNotFoundError):
        read_manifest(store)


def _check_hides_none(url: str, columns: Iterable[str]) -> None:
    names = {name.casefold(): name for name in columns}
    for folder in parse_address(url).folder.split("/"):
        key, sign, _ = folder.partition("=")
        if sign and key.casefold() in names:
            raise InvalidInputError(
                f"DuckDB would read the folder {folder!r} in place of the column "
                f"{names[key.casefold()]!r}. Name it otherwise, or use --partition-by."
            )


@contextlib.contextmanager
def exclusive(client: BlockingJournalClient, store: Store) -> Iterator[Callable[[], None]]:
    """Keep to one export at a time. Yields a check that this is still the one."""
    if (folder := local_folder(store.url)) is None:
        yield _claim(client, store.url)
        return
    try:
        (folder / RESERVED_FOLDER).mkdir(parents=True, exist_ok=True)
        lock = (folder / RESERVED_FOLDER / "export.lock").open("ab")
    except OSError as error:
        raise StoreError(f"cannot write to {folder}: {error.strerror}. Name another.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"another export is writing to {folder}. Wait for it.") from None
        for partial in (folder / PARTIAL_FOLDER).glob(f"{PARTIAL_PREFIX}*"):
            partial.unlink()
        yield lambda: None


def _claim(client: BlockingJournalClient, url: str) -> Callable[[], None]:
    """A bucket has no locks, so the latest export to begin names itself in a journal."""
    digest = hashlib.sha256(url.partition("?")[0].encode()).hexdigest()[:16]
    journal, owner = f"{EXPORT_CLAIMS}/{digest}", secrets.token_hex(16)
    try:
        with contextlib.suppress(ConflictError):
            client.apply(Change(journal, JournalSpec(journal), 0))
        client.append(journal, envelope.encode(owner) + b"\n", set_registers={_OWNER: owner})
    except NotAllowedError as error:
        raise type(error)(
            f"an export to a bucket claims it in the journal {journal!r}, but {error}"
        ) from None

    def check() -> None:
        if client.head(journal).registers.get(_OWNER) != owner:
            raise ConflictError("a later export has taken over, and goes on from here.")

    return check
