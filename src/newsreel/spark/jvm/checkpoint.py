"""How far a checkpoint has got, as the files that Spark writes in it say."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import msgspec

from newsreel.model.errors import BlobNotFoundError
from newsreel.store.base import Store


@dataclasses.dataclass(frozen=True)
class CheckpointState:
    """The id of the query, and the numbers of its last batches; -1 if there is none."""

    query: str
    begun: int
    finished: int


class _Metadata(msgspec.Struct):
    id: str


def read_checkpoint(store: Store, folder: str) -> CheckpointState | None:
    def last_batch(log: str) -> int:
        return _highest(blob.path.rpartition("/")[2] for blob in store.list(f"{folder}{log}/"))

    try:
        metadata = msgspec.json.decode(b"".join(store.get(f"{folder}metadata")), type=_Metadata)
    except (BlobNotFoundError, msgspec.DecodeError):
        return None
    return CheckpointState(metadata.id, last_batch("offsets"), last_batch("commits"))


class _Commit(msgspec.Struct, rename="camel"):
    next_batch_watermark_ms: int = 0


def read_watermark(folder: Path) -> float:
    """The Unix time that the next batch would run by; 0 if there is none."""
    last = _highest(file.name for file in folder.glob("commits/*"))
    if last < 0:
        return 0
    _version, _, commit = (folder / "commits" / str(last)).read_bytes().partition(b"\n")
    try:
        return msgspec.json.decode(commit, type=_Commit).next_batch_watermark_ms / 1000
    except msgspec.DecodeError:
        return 0  # Spark says what is wrong with the file.


def last_batch_begun(files: Iterable[str]) -> int:
    """By the paths of a checkpoint's files within its folder; -1 if there is none."""
    return _highest(path.removeprefix("offsets/") for path in files)


def _highest(names: Iterable[str]) -> int:
    return max((int(name) for name in names if name.isdecimal()), default=-1)
