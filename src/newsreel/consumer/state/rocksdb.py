"""State in RocksDB. The recovery log has an image of its files, and its write-ahead log since.

RocksDB works in a folder of its own, where it makes and deletes files when it likes. The logged
folder has hard links to those of the last image, so they stay for sweeps and rollbacks.
"""

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import rocksdict

from newsreel.consumer.recovery.errors import BrokenStoreError, StateError
from newsreel.consumer.recovery.records import Change, Remove, Resize
from newsreel.consumer.state.base import StoreContext
from newsreel.consumer.state.logged import LoggedState
from newsreel.consumer.state.rocksdb_wal import buffering_options, count_writes, pickles_in
from newsreel.consumer.state.timers.rocksdb import RocksTimers
from newsreel.consumer.state.timers.table import NAME as TIMERS
from newsreel.consumer.state.values import Values

MakeOptions = Callable[[], rocksdict.Options]

# An image is due when the write-ahead log reaches an eighth of the last one, since overwritten keys
# stay until RocksDB compacts, after four flushes. The upper bound limits what a takeover replays.
MIN_WAL_BYTES = 2 << 20
MAX_WAL_BYTES = 16 << 20
_IMMUTABLE = (".sst", ".blob")
_SETTINGS = ("OPTIONS", "rocksdict-config")
_DEFAULT = "default"
_FLUSHING = ("rocksdb.mem-table-flush-pending", "rocksdb.num-running-flushes")
_STATISTICS = "rocksdb.cfstats-no-file-histogram"
_INGESTED = re.compile(r"AddFile\(Total Files\): cumulative (\d+)")


class RocksShard(LoggedState):
    kind = "RocksDB"
    db: rocksdict.Rdict

    def __init__(
        self,
        context: StoreContext,
        options: MakeOptions | None,
        families: Mapping[str, MakeOptions | None],
        values: Values,
    ) -> None:
        super().__init__(context)
        self._make_options = options or rocksdict.Options
        self._make_database_options = options or (lambda: buffering_options(context.folder))
        self._families = families
        self._context.timers = RocksTimers(lambda: self.db, lambda: self._family_options(TIMERS))
        self._values = values
        # A handle that the application keeps holds its folder's lock, so each opening has its own.
        self._live_folders = (context.folder / f"live-{n}" for n in itertools.count())
        self._resources = contextlib.ExitStack()
        self._sizes: dict[str, int] = {}
        self._image_bytes = 0
        self._wal_name = ""
        self._sequence = 0
        self._ingested = 0
        self._listing: set[str] = set()

    def open_files(self) -> None:
        self._sizes = {file.name: file.stat().st_size for file in self.folder.iterdir()}
        self._open()

    def begin(self) -> None:
        if self._wal_name:
            self._check_unwritten()

    def changes(self) -> Iterator[Change]:
        with _reported("write"):
            self.db.flush_wal(sync=False)
        sequence = self.db.latest_sequence_number()
        written, self._sequence = sequence - self._sequence, sequence
        if self._wal_name:
            with open(self.folder / self._wal_name, "rb", buffering=0) as wal:
                begin, end = self._sizes[self._wal_name], os.fstat(wal.fileno()).st_size
                # A WriteBatch pickles by itself, so this is the first chance to refuse a value.
                for pickled in pickles_in(wal.fileno(), begin, end):
                    self._values.check_pickle(pickled)
                fits = end <= min(max(self._image_bytes // 8, MIN_WAL_BYTES), MAX_WAL_BYTES)
                # Writes with `disable_wal` are only in an image.
                if (
                    fits
                    and not self._changed_otherwise()
                    and count_writes(wal.fileno(), begin, end) == written
                ):
                    self._sizes[self._wal_name] = end
                    return self.writes(self._wal_name, begin, end)
        return self._new_image()

    def sizes(self) -> Mapping[str, int]:
        return self._sizes

    def content(self, file: str, offset: int, size: int) -> bytes:
        with open(self.folder / file, "rb") as source:
            source.seek(offset)
            return source.read(size)

    def rollback(self) -> None:
        self._resources.close()
        self._open()

    @contextlib.contextmanager
    def read(self) -> Iterator[rocksdict.Rdict]:
        self._check_unwritten()
        try:
            yield self.db
        finally:
            self._check_unwritten()

    def close_files(self) -> None:
        self._resources.close()

    def _check_unwritten(self) -> None:
        if self.db.latest_sequence_number() != self._sequence:
            raise BrokenStoreError(
                "RocksDB was written outside a transaction, by a query or another thread, so the "
                "shard recovers its last commit. Write only in the application's hooks."
            )

    def _open(self) -> None:
        live = self._live = next(self._live_folders)
        live.mkdir()
        self._resources.callback(shutil.rmtree, live, ignore_errors=True)
        for name, size in self._sizes.items():
            if name.endswith(_IMMUTABLE):
                os.link(self.folder / name, live / name)
            # rocksdict would load these, and options are the application's to choose.
            elif not name.startswith(_SETTINGS):
                shutil.copyfile(self.folder / name, live / name)
                os.truncate(live / name, size)
        options = self._options(self._make_database_options)
        with _reported("open"):
            found = rocksdict.Rdict.list_cf(str(live)) if self._sizes else []
            names = {_DEFAULT, *found, *self._families}
            families = {name: self._family_options(name) for name in names}
            self.db = rocksdict.Rdict(str(live), options, families)
        self._resources.callback(_close, self.db)
        # Column families, iterators and snapshots take these over.
        self.db.set_dumps(self._values.dumps)
        self.db.set_loads(self._values.loads)
        # Opening has changed the files, so the next commit makes an image.
        self._wal_name = ""

    def _family_options(self, name: str) -> rocksdict.Options:
        options = self._options(self._families.get(name))
        if name == TIMERS:
            # They must have the database's `raw_mode`, but FIFO compaction would lose timers.
            options.set_compaction_style(rocksdict.DBCompactionStyle.level())
        return options

    def _options(self, make: MakeOptions | None) -> rocksdict.Options:
        options = (make or self._make_options)()
        options.create_if_missing(not self._sizes)
        options.create_missing_column_families(True)
        options.set_error_if_exists(False)
        options.set_wal_dir("")
        options.set_db_paths([])
        options.set_recycle_log_file_num(0)
        options.set_wal_recovery_mode(rocksdict.DBRecoveryMode.absolute_consistency())
        options.set_keep_log_file_num(2)
        options.set_max_log_file_size(4 << 20)
        return options

    def _changed_otherwise(self) -> bool:
        """Whether there is a new write-ahead log, column family or option, or an ingested file."""
        before, self._listing = self._listing, set(os.listdir(self._live))
        new = self._listing - before
        if any(name.endswith(".log") or name.startswith("OPTIONS") for name in new):
            return True
        # What compactions make can wait for the next image.
        return bool(new) and self._count_ingested() != self._ingested

    def _count_ingested(self) -> int:
        reports = (one.property_value(_STATISTICS) or "" for one in self._column_families())
        return sum(int(count) for report in reports for count in _INGESTED.findall(report))

    def _column_families(self) -> list[rocksdict.Rdict]:
        return [self.db.get_column_family(name) for name in self.db.list_cf(str(self._live))]

    def _new_image(self) -> Iterator[Change]:
        image = self.folder.with_name("image")
        with _reported("flush"):
            self._flush()
            rocksdict.Checkpoint(self.db).create_checkpoint(str(image))
        self._listing, self._ingested = set(os.listdir(self._live)), self._count_ingested()
        self._wal_name = max((n for n in self._listing if n.endswith(".log")), key=_number)
        (image / self._wal_name).unlink(missing_ok=True)
        os.link(self._live / self._wal_name, image / self._wal_name)

        sizes = {file.name: file.stat().st_size for file in image.iterdir()}
        # By inode: after a rollback or a failover, RocksDB may use a file's name again.
        kept = {
            name
            for name, size in sizes.items()
            if self._sizes.get(name) == size and (image / name).samefile(self.folder / name)
        }
        gone = sorted(self._sizes.keys() - kept)
        shutil.rmtree(self.folder)
        image.rename(self.folder)
        self._sizes, self._image_bytes = sizes, sum(sizes.values())
        yield from map(Remove, gone)
        for name in sorted(sizes.keys() - kept):
            yield Resize(name, sizes[name])
            yield from self.writes(name, 0, sizes[name])

    def _flush(self) -> None:
        # The checkpoint would flush too, but rocksdict holds the GIL while it waits.
        families = self._column_families()
        for family in families:
            family.flush(False)
        while any(family.property_int_value(busy) for family in families for busy in _FLUSHING):
            if self.db.property_int_value("rocksdb.background-errors"):
                return
            time.sleep(0.001)


def _number(name: str) -> int:
    return int(Path(name).stem)


def _close(db: rocksdict.Rdict) -> None:
    # Closing flushes, which can fail, and to no purpose: the folder goes next.
    with contextlib.suppress(Exception):
        db.close()


@contextlib.contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # rocksdict raises plain Exceptions.
        raise StateError(
            f"cannot {action} the shard's RocksDB: {error}. Check its options, and that "
            "the disk has room."
        ) from error
