"""What a cluster notes in a store beside the data, so that the store alone is enough.

The notes outlive the keyspace: its loss cannot pass for a fresh start, and can be repaired.
Reading, replacing or deleting a note of a newer format raises NewerFormatError.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from typing import ClassVar, TypeVar

import msgspec

from newsreel.model import envelope
from newsreel.model.epoch import AppendSnapshot, Gap
from newsreel.model.errors import (
    ArchivedError,
    BlobNotFoundError,
    DamagedDataError,
    NewerFormatError,
)
from newsreel.model.formats import SPEC
from newsreel.model.names import COORDINATORS_FOLDER, RESERVED_FOLDER, is_internal
from newsreel.model.spec import JournalSpec
from newsreel.store.base import Blob
from newsreel.store.parallel import in_parallel
from newsreel.store.policy import under_root
from newsreel.store.urls import open_store

T = TypeVar("T")

CLUSTER_PATH = f"{RESERVED_FOLDER}/cluster.json"
_PRESENCE = f"{RESERVED_FOLDER}/presence.json"
_FOLDERS = f"{RESERVED_FOLDER}/folders/"
_HEADS = f"{RESERVED_FOLDER}/heads/"
_JOURNALS = f"{RESERVED_FOLDER}/journals/"
_FILE_NAME = re.compile(r"[0-9a-f]{40}\.json")


class ClusterClaim(msgspec.Struct, frozen=True):
    """This is the default store of the cluster `id`, a name that a restored cluster keeps.

    Each keyspace that takes the store has a higher `term`, and a `token` of its own. `question` is
    from one that wants to know whether this one still runs. Until it begins to write journals, it
    names the `last_writer` before it, which may take the store back.
    """

    id: str
    term: int = 0
    token: str = ""
    question: str = ""
    last_writer: "ClusterClaim | None" = None

    @property
    def holder(self) -> "ClusterClaim":
        """Only what says whose claim it is."""
        return ClusterClaim(self.id, self.term, self.token)


class PresenceNote(msgspec.Struct, frozen=True):
    """The cluster's last word, which answers the question in `claim`.

    A cluster of one gives the `place` of its data folder, which no copy of that has.
    """

    claim: ClusterClaim
    running: bool
    place: str = ""


class HeadClaim(msgspec.Struct, frozen=True):
    """The journal's closed epoch `number`, which ended at `start`, was opened for appends.

    One that is `mended` was made from the keyspace, so it is no witness that the keyspace is right.
    """

    journal: str
    start: int
    number: int
    mended: bool = False


class JournalNote(msgspec.Struct, frozen=True):
    """A journal's spec, and its epoch record as of `number`, with no `append_state` if open.

    `stored` says that every byte before `start` had been uploaded, or recorded as a gap.
    `elsewhere` says that the journal writes its files to another store than this note's.
    `file_root` is the folder that the spec's file:// URLs were under, if the broker had one.
    `table_id` names its table's note. With `needs_table`, the spec cannot stand in for that.
    """

    _format: ClassVar = SPEC

    spec: JournalSpec
    number: int = 0
    start: int = 0
    append_state: AppendSnapshot | None = msgspec.field(default=None, name="ledger")
    gaps: tuple[Gap, ...] = ()
    stored: bool = False
    elsewhere: bool = False
    file_root: str = ""
    table_id: str = ""
    needs_table: bool = False

    @property
    def _record_version(self) -> int:
        # Release 0.1.0 reads only version 1, and knows no notes of tables.
        return 2 if self.needs_table else self.spec._record_version

    def _from_version_1(self) -> "JournalNote":
        return msgspec.structs.replace(self, spec=self.spec._from_version_1())

    def stores(self, found_in: str) -> tuple[str, ...]:
        """Where to look for its files. A bucket may have been copied, or have another address."""
        named = (under_root(url, self.file_root) for url in self.spec.fragment.stores)
        others = [url for url in named if _place(url) != _place(found_in)]
        return (*others, found_in) if self.elsewhere else (found_in, *others)


def read_cluster_claim(store: str) -> ClusterClaim | None:
    return read_note(store, CLUSTER_PATH, ClusterClaim)


def write_cluster_claim(store: str, claim: ClusterClaim) -> None:
    write_note(store, CLUSTER_PATH, claim)


def read_presence(store: str) -> PresenceNote | None:
    return read_note(store, _PRESENCE, PresenceNote)


def write_presence(store: str, presence: PresenceNote) -> None:
    write_note(store, _PRESENCE, presence)


def read_generation(store: str, folder_id: str) -> int:
    """How far that data folder is known to have got."""
    with contextlib.suppress(ArchivedError, DamagedDataError):
        return read_note(store, _path(_FOLDERS, folder_id), int) or 0
    return 0


def write_generation(store: str, folder_id: str, generation: int) -> None:
    write_note(store, _path(_FOLDERS, folder_id), generation)


def read_head_claim(store: str, journal: str) -> HeadClaim | None:
    return read_note(store, _path(_HEADS, journal), HeadClaim)


def write_head_claim(store: str, claim: HeadClaim, *, was_read: bool = False) -> None:
    """`was_read` says that the caller has just read the old one, so it is of no newer format."""
    write_note(store, _path(_HEADS, claim.journal), claim, was_read=was_read)


def read_journal_note(store: str, journal: str) -> JournalNote | None:
    return read_note(store, _path(_JOURNALS, journal), JournalNote)


def write_journal_note(store: str, note: JournalNote, *, was_read: bool = False) -> None:
    write_note(store, _path(_JOURNALS, note.spec.name), note, was_read=was_read)


def delete_journal_note(store: str, journal: str) -> None:
    path = _path(_JOURNALS, journal)
    _refuse_newer(store, path, JournalNote)
    delete_note(store, path)


def list_journal_notes(store: str) -> list[Blob]:
    return list(_list(store, _JOURNALS).values())


def list_lone_claims(store: str) -> list[Blob]:
    """The head claims that have no journal's note beside them: those of deleted journals."""
    claims, noted = _list(store, _HEADS), _list(store, _JOURNALS)
    return [blob for name, blob in claims.items() if name not in noted]


def read_lone_claim(store: str, blob: Blob) -> HeadClaim | None:
    """None if it cannot be understood, since a deleted journal must not hold up a restore."""
    with contextlib.suppress(ArchivedError, DamagedDataError, NewerFormatError):
        return read_note(store, blob.path, HeadClaim)
    return None


def read_journal_notes(store: str, blobs: list[Blob]) -> list[JournalNote | None]:
    return in_parallel(lambda blob: read_note(store, blob.path, JournalNote), blobs, 8)


def _list(store: str, folder: str) -> dict[str, Blob]:
    found = {blob.path.removeprefix(folder): blob for blob in list_notes(store, folder)}
    # File managers and copying tools leave files of their own.
    return {name: found[name] for name in sorted(found) if _FILE_NAME.fullmatch(name)}


def _place(url: str) -> str:
    return open_store(url).url.partition("?")[0]


def _path(folder: str, journal: str) -> str:
    if is_internal(journal):
        # Apart from those that are listed.
        folder = COORDINATORS_FOLDER + folder.removeprefix(f"{RESERVED_FOLDER}/")
    return f"{folder}{file_name(journal)}.json"


def file_name(name: str) -> str:
    # A name may be too long for one file name, and may equal a folder of another's.
    return hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest()


def list_notes(store: str, folder: str) -> Iterator[Blob]:
    return open_store(store).list(folder)


def delete_note(store: str, path: str) -> None:
    open_store(store).delete(path)


def read_note(store: str, path: str, kind: type[T]) -> T | None:
    try:
        stored = b"".join(open_store(store).get(path))
    except BlobNotFoundError:
        return None
    return envelope.decode(stored, kind, f"{path} in store {store}")


def write_note(store: str, path: str, note: object, *, was_read: bool = False) -> None:
    if not was_read:
        _refuse_newer(store, path, type(note))
    target, content = open_store(store), [envelope.encode(note)]
    try:
        target.put(path, content)
    except ArchivedError:
        # Azure lets an archived file be deleted, but not replaced.
        target.delete(path)
        target.put(path, content)


def _refuse_newer(store: str, path: str, kind: type) -> None:
    # Writing a damaged or archived note again is how it is mended.
    with contextlib.suppress(ArchivedError, DamagedDataError):
        read_note(store, path, kind)
