"""Keeps a recovery log short, by logging its oldest files once more, a little with each commit."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol

from newsreel.consumer.recovery.records import MAX_WRITE_BYTES, Change, Copy, Remove

# A file is swept once the log that it needs is longer than this many states, plus the slack.
LOG_PER_STATE = 2
SLACK_BYTES = 2 << 20
# Bytes copied per byte of news. The log thus grows by 1.5 states while all are swept, at most.
_PACE = 2
_MIN_STEP_BYTES = 128 << 10


class Files(Protocol):
    """The state's files, as they are with the transaction that is being logged."""

    def sizes(self) -> Mapping[str, int]: ...

    def content(self, file: str, offset: int, size: int) -> bytes: ...


@dataclasses.dataclass
class _Sweep:
    """`file` is copied up to `at`. Bytes past `end` were written since the offset `began`."""

    file: str
    began: int
    at: int
    end: int


class Sweeper:
    """Knows from which offset on the log holds all of each file: where it was made or last swept.

    It learns that from the records alone, so a new primary goes on where the last one stopped.
    Nothing before `base` is needed.
    """

    def __init__(self, base: int) -> None:
        self.base = base
        self._since: dict[str, int] = {}
        self._sweep: _Sweep | None = None

    def note(self, record: Change | Copy, offset: int) -> None:
        """Take in a record of the transaction at `offset`. An earlier offset is safe too."""
        file, sweep = record.file, self._sweep
        if isinstance(record, Remove):
            self._since.pop(file, None)
            if sweep is not None and sweep.file == file:
                self._sweep = None
            return
        self._since.setdefault(file, offset)
        if isinstance(record, Copy):
            self._note_copy(record, offset)

    def step(self, files: Files, offset: int, news: int, checkpoint: int) -> Iterator[Copy]:
        """What to add to a transaction that begins at `offset` and changes `news` bytes."""
        sizes = files.sizes()
        limit = LOG_PER_STATE * (sum(sizes.values()) + checkpoint) + SLACK_BYTES
        budget = max(_PACE * (news + checkpoint), _MIN_STEP_BYTES)
        while budget > 0 and (sweep := self._sweep or self._begin(sizes, offset, limit)):
            file, at = sweep.file, sweep.at
            size = max(0, min(min(sweep.end, sizes[file]) - at, budget, MAX_WRITE_BYTES))
            copy = Copy(file, sizes[file], at, files.content(file, at, size) if size else b"")
            self.note(copy, offset)
            yield copy
            budget -= size
        # Each new base costs an upload and a write to the keyspace, so it must be worth that.
        oldest = min(self._since.values(), default=offset)
        if oldest - self.base > SLACK_BYTES:
            self.base = oldest

    def _begin(self, sizes: Mapping[str, int], offset: int, limit: int) -> _Sweep | None:
        file = min(self._since, key=self._since.__getitem__, default=None)
        if file is None or offset - max(self._since[file], self.base) <= limit:
            return None
        return _Sweep(file, offset, 0, sizes[file])

    def _note_copy(self, copy: Copy, offset: int) -> None:
        if not copy.offset:
            self._sweep = _Sweep(copy.file, offset, 0, copy.size)
        sweep = self._sweep
        if sweep is not None and (sweep.file, sweep.at) == (copy.file, copy.offset):
            sweep.at += len(copy.data)
            sweep.end = min(sweep.end, copy.size)
            if sweep.at >= sweep.end:
                self._since[copy.file], self._sweep = sweep.began, None
