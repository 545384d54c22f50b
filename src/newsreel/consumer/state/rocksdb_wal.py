"""RocksDB's write-ahead log: buffering it, counting its writes, and finding pickles among them."""

import mmap
import os
import pickle
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import rocksdict

_BLOCK_BYTES = 32 << 10
# A record's checksum, length and type. A write batch begins with its sequence number and count.
_RECORD = struct.Struct("<4xHB")
_BATCH = struct.Struct("<8xI")
_WHOLE_BATCH = struct.Struct("<4xHB8xI")
_FULL, _FIRST, _LAST = 1, 2, 4
# By the tag of a batch's entry: whether it names a column family, and how many strings it has.
_ENTRIES = {
    0: (0, 1),
    1: (0, 2),
    4: (1, 1),
    5: (1, 2),
    14: (1, 2),
    15: (0, 2),
    22: (0, 2),
    23: (1, 2),
}
# rocksdict's mark of a value that it does not encode itself, and the start of a pickle.
_PICKLE = bytes([6, 0x80, pickle.DEFAULT_PROTOCOL, 0x95])
_BUFFERING = {
    "OPTIONS-000001": """
        [Version]
        rocksdb_version=6.0.0
        options_file_version=1.1
        [DBOptions]
        manual_wal_flush=true
        [CFOptions "default"]
    """,
    "rocksdict-config.json": '{"raw_mode": false, "prefix_extractors": {}}',
}


def buffering_options(scratch: Path) -> rocksdict.Options:
    """The defaults, but the log waits for `flush_wal`, which saves each write a system call.

    rocksdict has no setter for that, and can only load it from a database's files.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name, text in _BUFFERING.items():
            Path(folder, name).write_text(text)
        try:
            return rocksdict.Options.load_latest(folder)[0]
        except Exception:
            # A later rocksdict may read these files otherwise. Writes are then only slower.
            return rocksdict.Options()


def count_writes(file: int, begin: int, end: int) -> int:
    """The keys written by the batches from `begin` to `end`. Each took one sequence number."""
    count = 0
    # The start of a batch that a block's end has cut before its count.
    cut: bytes | None = None
    whole_batch, header = _WHOLE_BATCH.unpack_from, _RECORD.size
    while begin < end:
        size = min(end - begin, _BLOCK_BYTES - begin % _BLOCK_BYTES)
        block = os.pread(file, size, begin) + bytes(_WHOLE_BATCH.size)
        begin += size
        at, last = 0, size - header
        while at <= last:
            length, kind, keys = whole_batch(block, at)
            if kind == _FULL:
                count += keys
            elif kind == _FIRST or cut is not None:
                cut = (cut or b"") + block[at + header : at + header + min(length, _BATCH.size)]
                if len(cut) >= _BATCH.size:
                    count += _BATCH.unpack_from(cut)[0]
                    cut = None
            at += header + length
    return count


def pickles_in(file: int, begin: int, end: int) -> Iterator[bytes]:
    """The values that were pickled, by the batches from `begin` to `end`."""
    if begin == end:
        return
    with mmap.mmap(file, end, access=mmap.ACCESS_READ) as log:
        if log.find(_PICKLE, begin) < 0:
            return
        batch = bytearray()
        while begin < end:
            if (left := _BLOCK_BYTES - begin % _BLOCK_BYTES) < _RECORD.size:
                begin += left
                continue
            length, kind = _RECORD.unpack_from(log, begin)
            begin += _RECORD.size + length
            if _FULL <= kind <= _LAST:
                batch += log[begin - length : begin]
            if kind in (_FULL, _LAST):
                if _PICKLE in batch:
                    yield from (one[1:] for one in _strings(bytes(batch)) if one[:4] == _PICKLE)
                batch.clear()


def _strings(batch: bytes) -> Iterator[bytes]:
    at = _BATCH.size
    while at < len(batch) and batch[at] in _ENTRIES:
        has_family, strings = _ENTRIES[batch[at]]
        at = _varint(batch, at + 1)[1] if has_family else at + 1
        for _ in range(strings):
            size, at = _varint(batch, at)
            yield batch[at : at + size]
            at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
