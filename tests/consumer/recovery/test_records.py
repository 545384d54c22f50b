"""The log's format and its sweeps, with no broker."""

import random
import struct
import subprocess
import sys
import zlib

import pytest

from newsreel.consumer.recovery import records, sweep
from newsreel.consumer.recovery.playback import Playback
from newsreel.consumer.recovery.records import Commit, Remove, Resize, Write
from newsreel.consumer.state import Postgres, RocksDB
from newsreel.model.errors import DamagedDataError, InvalidInputError, NewerFormatError

SOME = [Write("a.db", 5, b"data"), Resize("b", 0), Remove("b"), Commit("SQLite", 7, b"\0")]
LOG = b"".join(map(records.encode, SOME))


def test_the_bytes_are_as_documented():
    body = b"\x94\x01\xa4a.db\x05\xc4\x04data"
    assert records.encode(SOME[0]) == b"NRL\x01" + struct.pack("<II", 14, zlib.crc32(body)) + body


def test_a_log_may_be_cut_anywhere():
    parser = records.Parser(100, "log")
    assert [record for byte in LOG for record in parser.feed(bytes([byte]))] == SOME
    assert parser.offset == parser.end == 100 + len(LOG)


def test_no_flipped_bit_goes_unseen():
    for bit in range(8 * len(LOG)):
        damaged = bytearray(LOG)
        damaged[bit // 8] ^= 1 << bit % 8
        parser = records.Parser(0, "log")
        try:
            found = list(parser.feed(damaged))
        except (DamagedDataError, NewerFormatError):
            continue
        assert found == SOME[: len(found)]
        assert parser.offset < parser.end, bit


def test_a_newer_version_is_refused_whatever_its_header_holds():
    with pytest.raises(NewerFormatError, match=r"'log' from offset 7 .* version 2.*Upgrade"):
        list(records.Parser(7, "log").feed(b"NRL\x02" + b"\xff" * 8))


@pytest.mark.parametrize("name", ["../up", "/root", "a/b", "..", "", "a\n"])
def test_a_record_names_only_files_of_its_folder(name):
    with pytest.raises(DamagedDataError, match="names the file"):
        list(records.Parser(0, "log").feed(records.encode(Remove(name))))


class Files(dict):
    def sizes(self):
        return {name: len(content) for name, content in self.items()}

    def content(self, file, offset, size):
        return bytes(self[file][offset : offset + size])

    def change(self, rng):
        name, at = rng.choice("abcdef"), rng.randrange(400)
        [kind] = rng.choices([Write, Resize, Remove], [20, 2, 1])
        if kind is Remove:
            self.pop(name, None)
            return Remove(name)
        content = self.setdefault(name, bytearray())
        if kind is Resize:
            at *= rng.randrange(2)
            content[:] = content[:at].ljust(at, b"\0")
            return Resize(name, at)
        data = rng.randbytes(rng.randrange(1, 60))
        content[:] = content.ljust(at, b"\0")
        content[at : at + len(data)] = data
        return Write(name, at, data)


class Log(bytearray):
    def __init__(self, folder):
        self.folder, self.files, self.sweeper = folder, Files(), sweep.Sweeper(0)

    def commit(self, changes):
        """Returns the bytes that were swept."""
        begin = len(self)
        for change in changes:
            self.sweeper.note(change, begin)
            self += records.encode(change)
        copies = list(self.sweeper.step(self.files, begin, len(self) - begin, 0))
        self += b"".join(map(records.encode, [*copies, Commit("", self.sweeper.base, b"")]))
        return sum(len(copy.data) for copy in copies)

    def recover(self, start):
        playback = Playback(self.folder, "log", start)
        playback.feed(self[start:])
        playback.close()
        assert playback.is_whole
        assert {file.name: file.read_bytes() for file in self.folder.iterdir()} == self.files
        return playback.sweeper


@pytest.fixture
def log(monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "SLACK_BYTES", 0)
    monkeypatch.setattr(sweep, "_MIN_STEP_BYTES", 1)
    return Log(tmp_path / "playback")


@pytest.mark.parametrize("crashes", [0.01, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_the_log_from_each_base_is_the_whole_state_and_stays_short(log, seed, crashes):
    rng, bases = random.Random(seed), [0]
    for _ in range(400):
        log.commit([log.files.change(rng) for _ in range(rng.randrange(4))])
        assert len(log) - log.sweeper.base < 6 * 6 * 460
        if log.sweeper.base != bases[-1]:
            bases.append(log.sweeper.base)
            log.recover(bases[-1])
        if rng.random() < crashes:
            log.sweeper = log.recover(rng.choice(bases[-2:]))
    assert len(bases) > 5
    assert bases == sorted(bases)


def test_a_sweep_ends_though_no_primary_commits_twice(log):
    log.files["large"] = bytearray(2000)
    log.commit([Write("large", 0, bytes(2000))])
    for _ in range(120):
        log.sweeper = log.recover(log.sweeper.base)
        log.commit([Write("large", 0, bytes(50))])
        assert len(log) - log.sweeper.base < 5 * 2000


def test_files_that_are_soon_replaced_are_never_swept(log):
    for number in range(20):
        gone = [Remove(name) for name in log.files]
        log.files = Files({f"table{number}": bytes(1000)})
        begin = len(log)
        assert log.commit([*gone, Write(f"table{number}", 0, bytes(1000))]) == 0
        assert log.sweeper.base == begin
    log.recover(begin)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: RocksDB(options=object()), "as a function"),
        (lambda: RocksDB(column_families=["users"]), "as a mapping"),
        (lambda: RocksDB(types=Files), "list of classes"),
        (lambda: RocksDB(types=["Files"]), "list of classes"),
        (lambda: Postgres(None), "not a NoneType"),
    ],
)
def test_a_stores_settings_are_checked_at_once(make, why):
    with pytest.raises(InvalidInputError, match=why):
        make()


def test_a_library_is_imported_only_when_its_store_is_used():
    code = (
        "import sys; from newsreel.consumer.state import *; SQLite(), RocksDB(), Postgres();"
        "print({'apsw', 'rocksdict', 'psycopg'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
