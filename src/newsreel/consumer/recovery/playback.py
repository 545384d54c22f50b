"""A folder of files that follows a recovery log."""

import os
import re
import shutil
from pathlib import Path

from newsreel.consumer.recovery import records
from newsreel.consumer.recovery.log import EXTERNAL
from newsreel.consumer.recovery.records import Commit, Copy, Remove, Resize, Write
from newsreel.consumer.recovery.sweep import Sweeper

_MAX_OPEN_FILES = 8
# Libraries obey files beside their own: a SQLite rollback journal can name any file to delete.
_FILES_OF_KIND = {
    "JSONFile": r"state\.json",
    "SQLite": r"state\.db",
    "RocksDB": r"CURRENT|(MANIFEST|OPTIONS)-\d+|\d+\.(log|sst|blob)|rocksdict-config\.json",
}


class WrittenOffError(Exception):
    """The playback has applied bytes, from `begin` to `end`, that later commits do not build on."""

    def __init__(self, begin: int, end: int) -> None:
        super().__init__(begin, end)
        self.begin, self.end = begin, end


class Playback:
    """Applies the log's bytes from the offset `start` on, to a folder that it empties first.

    It may start at any append. Writes do not depend on what a file held, so the files are right
    once a commit's `base` is no earlier than `start`. Nothing is synced: the log is what lasts.
    """

    def __init__(self, folder: Path, log: str, start: int) -> None:
        self.folder = folder
        self.start = start
        self.commit: Commit | None = None
        # Of the state store that has committed, if any has.
        self.kind: str | None = None
        self.is_whole = start == 0
        self.parser = records.Parser(start, log)
        self.sweeper = Sweeper(start)
        self._append_at = start
        self._skipped_from: int | None = None
        self._open: dict[str, int] = {}
        self._empty()

    @property
    def offset(self) -> int:
        return self.parser.end

    @property
    def is_between_appends(self) -> bool:
        return self._append_at == self.parser.end

    def foreign_files(self) -> list[str]:
        """Those that the state store which committed never makes."""
        own = _FILES_OF_KIND.get(self.kind or "", "")
        return sorted(name for name in os.listdir(self.folder) if not re.fullmatch(own, name))

    def feed(self, data: bytes) -> None:
        for record in self.parser.feed(data):
            if isinstance(record, Write | Resize | Remove | Copy):
                # Until it is whole, a file that seems new may be from before the start.
                self.sweeper.note(record, self._append_at if self.is_whole else self.start)
            else:
                self._append_at = self.parser.offset
            match record:
                case Write():
                    self._write(record)
                case Copy() if not self.is_whole:
                    os.ftruncate(self._file(record.file), record.size)
                    self._write(record)
                case Resize():
                    os.ftruncate(self._file(record.file), record.size)
                case Remove():
                    self.close()
                    (self.folder / record.file).unlink(missing_ok=True)
                case Commit():
                    self.commit, self.kind = record, record.kind
                    self.is_whole |= record.base >= self.start
                    self.sweeper.base = record.base
                case records.External():
                    self.kind = self.kind or EXTERNAL
                case records.WriteOff(begin) if begin != self._skipped_from:
                    raise WrittenOffError(begin, self.parser.offset - len(records.encode(record)))
                case records.StartOver():
                    self._empty()
                    self.commit = self.kind = None
                    self.start, self.is_whole = self.parser.offset, True
                    self.sweeper = Sweeper(self.start)

    def skip_to(self, offset: int) -> None:
        self._skipped_from, self.parser = self.offset, records.Parser(offset, self.parser.log)
        self._append_at = offset

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _empty(self) -> None:
        self.close()
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True)

    def _write(self, record: Write | Copy) -> None:
        file, written = self._file(record.file), 0
        while written < len(record.data):
            written += os.pwrite(file, record.data[written:], record.offset + written)

    def _file(self, name: str) -> int:
        if name not in self._open:
            if len(self._open) >= _MAX_OPEN_FILES:
                self.close()
            self._open[name] = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._open[name]
