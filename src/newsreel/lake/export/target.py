"""The folder or bucket that holds an export.

Its manifest lists the files and says how far the table has been read. Replacing that is the
commit point. A file of ours that it does not list was left by a killed export, and is deleted
before any other is written, so no reader ever sees a row twice.
"""

import contextlib
import fcntl
import hashlib
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from newsreel.client.blocking import BlockingJournalClient
from newsreel.messages.position import Position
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
from newsreel.model.schema import Schema
from newsreel.model.spec import Change, JournalSpec
from newsreel.store.base import Store, in_blocks
from newsreel.store.bookkeeping import EXPORT_CLAIMS
from newsreel.store.urls import local_folder

LATEST_FILE = "latest.parquet"
_MANIFEST = f"{RESERVED_FOLDER}/export.json"
_OUR_FILE = re.compile(r"([^/]+=[^/]+/)*(latest|rows-\d+-[0-9a-f]{8})\.parquet")
_OWNER = "owner"


class Manifest(msgspec.Struct):
    """`position` is a subscription's, and `steps` counts the commits that added rows.

    Release 0.1.0 wrote no `table_id` or `field_ids`. While `is_rewriting`, some files may have
    other columns than `schema`.
    """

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

    def start(self) -> Position | None:
        return Position.from_json(self.position) if self.position else None


class ExportFolder:
    """Use it within `exclusive`, whose `check_claim` it takes."""

    def __init__(self, store: Store, check_claim: Callable[[], None]) -> None:
        self._store = store
        self._check_claim = check_claim
        self._run = secrets.token_hex(4)
        self.present = {blob.path for blob in store.list("")}

    def commit(self, manifest: Manifest) -> None:
        self._check_claim()
        self._store.put(_MANIFEST, [envelope.encode(manifest)])

    def delete_unlisted(self, manifest: Manifest) -> None:
        for path in sorted(filter(_OUR_FILE.fullmatch, self.present - set(manifest.files))):
            self._check_claim()
            self._store.delete(path)
            self.present.remove(path)

    def new_file_name(self, step: int) -> str:
        """No other run has used it, so none that is slow to stop can replace or delete it."""
        return f"rows-{step:08d}-{self._run}.parquet"

    def read(self, path: str) -> Any:
        try:
            return pq.ParquetFile(pa.BufferReader(b"".join(self._store.get(path)))).read()
        except (pa.ArrowException, OSError) as error:
            raise StoreError(
                f"{path!r} in {self._store.url} is damaged: {error}. Export again with --rebuild."
            ) from None

    def write(self, path: str, rows: Any) -> None:
        output = pa.BufferOutputStream()
        pq.write_table(rows, output, compression="zstd")
        self._check_claim()
        self._store.put(path, in_blocks([output.getvalue().to_pybytes()]))
        self.present.add(path)


def read_manifest(store: Store) -> Manifest | None:
    where = f"{_MANIFEST} in {store.url}"
    try:
        manifest = envelope.decode(b"".join(store.get(_MANIFEST)), Manifest, where)
        manifest.start()
    except BlobNotFoundError:
        return None
    except (DamagedDataError, InvalidInputError) as error:
        raise DamagedDataError(
            f"{where} is damaged, so nothing says which rows are exported. "
            "Restore it, or export them all again with --rebuild."
        ) from error
    return manifest


def check_free(store: Store) -> None:
    """Refuse a place that holds anything but an export of ours, before it is locked or claimed."""
    paths = {blob.path for blob in store.list("")}
    others = sorted(path for path in paths if not path.rpartition("/")[2].startswith("."))
    others = [path for path in others if not path.startswith(f"{RESERVED_FOLDER}/")]
    if others and _MANIFEST not in paths:
        raise InvalidInputError(
            f"{store.url} holds {others[0]!r}, and no record of an export. Name an empty folder."
        )
    if _MANIFEST in paths:
        # Only a newer format counts here. Damage is judged under the lock.
        with contextlib.suppress(DamagedDataError):
            read_manifest(store)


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
