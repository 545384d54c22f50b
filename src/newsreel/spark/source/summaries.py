"""Summaries of a journal's blocks: where whole records end, and which runs of UUIDs they hold.

Plans are made from these alone. A stored file never changes, so its summary is kept beside it
in the store, and each file is scanned once however many queries read it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import zlib

import msgspec
from msgspec.structs import replace

from newsreel.formats.arrow.codec import Rows, decode_batch
from newsreel.formats.framing import Framing
from newsreel.formats.undecoded import Oversized, Undecoded
from newsreel.model.errors import ArchivedError, BlobNotFoundError, NewsreelError
from newsreel.model.formats import SUMMARY
from newsreel.model.fragment import Fragment
from newsreel.model.names import RESERVED_FOLDER
from newsreel.spark.source.journal_bytes import JournalBytes, checksum
from newsreel.spark.source.json_plain import is_plainly_spelled
from newsreel.spark.source.json_skim import skim
from newsreel.spark.source.sequencing import MessageRun, are_alone, find_runs
from newsreel.spark.workers.connections import client_for
from newsreel.store.base import in_blocks
from newsreel.store.urls import open_store

BLOCK_BYTES = 4 << 20
_SEAL_BYTES = 256
# Another layout, or another idea of what is plain, is a new version. Each has its own folder, so
# no release reads or replaces the summaries of another.
_FOLDER = f"{RESERVED_FOLDER}/summaries/v{SUMMARY.version}"


class Seal(msgspec.Struct, frozen=True, array_like=True):
    """The checksum of the `length` bytes before an offset, which tells a journal made anew."""

    length: int
    crc: int

    @classmethod
    def of(cls, data: bytes) -> "Seal":
        return cls(len(data), zlib.crc32(data))


class BlockSummary(msgspec.Struct, frozen=True, array_like=True):
    """Whole records. `unstamped` says that some have no UUID, and so are committed as they are.

    `starts_well` says that the first of them parses. An `oversized` block is one record that is
    too large to read, and its `crc` is of just the start that is kept. So many are `alone`,
    outside any transaction. If it was scanned `singly`, each message is a run.
    """

    begin: int
    end: int
    runs: list[MessageRun]
    unstamped: bool
    seal: Seal
    crc: int
    starts_well: bool
    alone: int
    singly: bool
    oversized: bool = False


class Summary(msgspec.Struct, frozen=True):
    """`plain` says that Spark's own reader may have the file, as long as `judged_as` holds."""

    blocks: list[BlockSummary]
    judged_as: str = ""
    plain: bool = False


@dataclasses.dataclass(frozen=True)
class RangeRead:
    """A call that reads a range. It returns its error, which a job would reduce to text."""

    broker: str
    journal: str
    begin: int
    end: int
    fragments: list[Fragment] = dataclasses.field(repr=False)  # Their URLs are secrets.

    def __call__(self) -> object:
        try:
            return self._read(JournalBytes(client_for(self.broker), self.journal, self.fragments))
        except NewsreelError as error:
            return error

    def _read(self, source: JournalBytes) -> object:
        return b"".join(source.read(self.begin, self.end))


@dataclasses.dataclass(frozen=True)
class Scan(RangeRead):
    """Summarises the whole records of a range. With `judge_as`, it sees if they are plain too."""

    framing: Framing
    judge_as: str = ""
    singly: bool = False

    def _read(self, source: JournalBytes) -> Summary:
        blocks, plain = [], bool(self.judge_as)
        left, recent = Undecoded(self.journal, self.begin), b""
        for piece in in_blocks(source.read(self.begin, self.end), BLOCK_BYTES):
            left = left.plus(self.framing, piece)
            recent = recent[-2 * _SEAL_BYTES :] + piece if left.passing or left.oversized else piece
            if not left.may_have_records:
                continue
            if left.oversized is not None:
                last = recent[: len(recent) - len(left.data)]
                blocks.append(self._oversized_block(left.oversized, last))
                plain = False
            begin, data = left.offset, left.data
            plain = plain and is_plainly_spelled(self.framing, data[: data.rfind(b"\n") + 1])
            read = functools.partial(decode_batch, final=False) if plain else skim
            rows = read(self.framing, data, journal=self.journal, offset=begin)
            plain = plain and not rows.bad
            if size := rows.end - begin:
                blocks.append(_block(begin, rows, memoryview(data)[:size], self.singly))
            left = left.after(rows.end)
        return Summary(blocks, self.judge_as, plain and not left.data and not source.asked_broker)

    def _oversized_block(self, record: Oversized, last: bytes) -> BlockSummary:
        rows = decode_batch(
            self.framing, b"", journal=self.journal, offset=record.end, columns=(), after=record
        )
        block = _block(record.offset, rows, memoryview(record.start), False)
        return replace(block, seal=Seal.of(last[-_SEAL_BYTES:]), oversized=True)


def _block(begin: int, rows: Rows, data: memoryview, singly: bool) -> BlockSummary:
    seal = Seal.of(bytes(data[-_SEAL_BYTES:]))
    runs, unstamped = find_runs(rows, singly)[0], not rows.clocks.all()
    checks = (seal, checksum(data), 0 not in rows.bad)
    return BlockSummary(
        begin, rows.end, runs, unstamped, *checks, int(are_alone(rows).sum()), singly
    )


def load_summary(framing: Framing, file: Fragment) -> Summary | None:
    """None if it has to be made. Raises StoreError if the store does not say whether it has one."""
    with contextlib.suppress(BlobNotFoundError, ArchivedError, msgspec.DecodeError, zlib.error):
        packed = b"".join(open_store(file.store).get(_path(framing, file)))
        return msgspec.msgpack.decode(zlib.decompress(packed), type=Summary)
    return None


def keep_summary(framing: Framing, file: Fragment, summary: Summary) -> None:
    packed = zlib.compress(msgspec.msgpack.encode(summary), 1)
    open_store(file.store).put(_path(framing, file), [packed])


def _path(framing: Framing, file: Fragment) -> str:
    reading = hashlib.sha256(f"{framing.content_type} {framing.uuid_key}".encode()).hexdigest()
    return f"{_FOLDER}/{file.journal}/{file.begin:016x}-{file.sha1}-{reading[:8]}"
