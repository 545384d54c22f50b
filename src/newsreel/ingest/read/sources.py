"""From files, globs, folders and standard input to private, unpacked copies of their content.

All later steps read the copy, so a file that changes meanwhile cannot be read in two ways.
"""

import bz2
import contextlib
import glob
import hashlib
import lzma
import os
import re
import stat
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa
from isal import igzip, isal_zlib

from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import (
    PACKED_SUFFIXES,
    PIECE_BYTES,
    Content,
    data_suffix,
    log_name,
    pieces,
    read_range,
    scratch_file,
    unpacked_name,
    write_scratch,
)
from newsreel.ingest.read.inodes import inode_of, is_open_for_writing
from newsreel.ingest.read.limits import MAX_PACKING_LAYERS, too_large, unpacked_limit
from newsreel.ingest.read.rotation import oldest_first
from newsreel.ingest.report import Progress, counted, refusal
from newsreel.model.errors import suggestion

STANDARD_INPUT = "standard input"
FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".json", ".geojson"), "json"),
    ".parquet": "parquet",
    ".avro": "avro",
}
_TABLE_FORMATS = {
    "a Delta": r"(^|/)_delta_log/",
    "an Iceberg": r"(^|/)metadata/[^/]+\.metadata\.json$",
    "a Hudi": r"(^|/)\.hoodie/",
}
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": lambda file: igzip.open(file),  # type: ignore[no-untyped-call]
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    b"\xfd7zXZ\x00": lzma.LZMAFile,
    **{b"BZh%d1AY&SY" % level: bz2.BZ2File for level in range(1, 10)},
}
_UNPACKING_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,  # zipfile's word for a password or an unknown method
    zipfile.BadZipFile,
    zlib.error,
    isal_zlib.error,
    lzma.LZMAError,
)


class Sources:
    """Finds and unpacks what the user named. Files that it passes over go into `warnings`."""

    def __init__(self, options: IngestOptions, warnings: list[str], progress: Progress) -> None:
        self._options = options
        self._warnings = warnings
        self._progress = progress
        self.paths: dict[str, str] = {}

    def contents(self, files: Sequence[str | os.PathLike[str]]) -> Iterator[Content]:
        """Each content is open until the next is asked for."""
        self.paths = dict(found for given in files for found in self._expand(os.fspath(given)))
        for path in oldest_first(list(self.paths)):
            root = self.paths[path]
            name = STANDARD_INPUT if path == "-" else _encodable(path)
            origin = name if path == "-" else _encodable(os.path.abspath(path))
            with scratch_file() as copy:
                content = Content(name, origin, copy, _encodable(os.path.abspath(root)))
                try:
                    content = self._snapshot(path, content)
                except OSError as error:
                    raise refusal(name, f"cannot read it: {error.strerror}.") from None
                limit = unpacked_limit(content.size, self._options.max_size)
                yield from self._unpack(content, limit, 0)

    def _expand(self, given: str) -> list[tuple[str, str]]:
        """Each file, with the folder in which it was looked for."""
        if given == "-":
            return [(given, "")]
        root = path = os.path.expanduser(given)
        # A name that exists is never a pattern, even if it holds brackets.
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        if not matches:
            raise refusal(_encodable(given), _why_missing(path))
        while root and not os.path.isdir(root):
            root = os.path.dirname(root)
        return [
            (file, root)
            for match in matches
            for file in (self._walk(match) if os.path.isdir(match) else [match])
        ]

    def _walk(self, folder: str) -> list[str]:
        def fail(error: OSError) -> None:
            raise refusal(error.filename, f"cannot list it: {error.strerror}.")

        names: list[str] = []
        seen = {os.path.realpath(folder)}
        for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
            names += (os.path.relpath(os.path.join(parent, file), folder) for file in files)
            for name in sorted(folders):
                path = os.path.join(parent, name)
                if os.path.islink(path) and not _leads_out(path, seen):
                    folders.remove(name)
        return [os.path.join(folder, name) for name in self._data_files(folder, sorted(names))]

    def _data_files(self, container: str, names: list[str]) -> list[str]:
        for kind, pattern in _TABLE_FORMATS.items():
            if any(map(re.compile(pattern).search, names)):
                raise refusal(
                    container,
                    f"it holds {kind} table, whose files also have rows that were deleted or "
                    "replaced. Write its current rows out as Parquet, and ingest those.",
                )
        names = [name for name in names if not _is_hidden(name)]
        logs = {name: log_name(os.path.basename(name)) for name in names}
        rotated = {name for name in names if logs[name] != os.path.basename(unpacked_name(name))}
        # A lone log is read whatever its name, and stays so when it is rotated.
        if len(names) == 1 or (len(set(logs.values())) == 1 and len(names) - len(rotated) == 1):
            return names
        packed = {name for name in names if name.lower().endswith(PACKED_SUFFIXES)}
        named = {name for name in names if data_suffix(name) in FORMAT_OF_SUFFIX}
        live = {logs[name] for name in names if name not in rotated and name not in packed}
        if self._options.format and not named and all(logs[name] in live for name in packed):
            return names
        packed_logs = {logs[name] for name in packed & rotated}
        data = [
            name for name in names if name in named or name in packed or logs[name] in packed_logs
        ]
        if not data:
            raise refusal(
                container,
                "it holds no file named like CSV, JSON, Parquet or Avro. "
                "Name the files, or pass --format to read all of them.",
            )
        if others := sorted(set(names) - set(data)):
            self._warnings.append(
                f"{container}: passed over {counted(len(others), 'file')} not named like data: "
                f"{', '.join(others[:5])}{', ...' if len(others) > 5 else ''}."
            )
        return data

    def _snapshot(self, path: str, content: Content) -> Content:
        name, copy = content.name, content.file
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            before = None if path == "-" else os.fstat(file.fileno())
            if before is None or not stat.S_ISREG(before.st_mode):
                while piece := file.read(PIECE_BYTES):
                    write_scratch(copy, piece)
                    self._progress(f"Receiving {name}", copy.tell(), 0)
                return replace(content, origin=STANDARD_INPUT, root="")
            size, is_open = before.st_size, is_open_for_writing(file.fileno())
            for piece in pieces(file, end=size):
                write_scratch(copy, piece)
                self._progress(f"Opening {name}", copy.tell(), size)
            after = os.fstat(file.fileno())
            is_changed = (after.st_size, after.st_mtime_ns) != (size, before.st_mtime_ns)
            if is_changed and (copy.tell() != size or _digest(file, size) != _digest(copy, size)):
                raise refusal(name, "it changed while it was read. Run again once it is written.")
            is_growing = after.st_size > size
            return replace(
                content,
                inode=inode_of(file.fileno()),
                modified_ns=before.st_mtime_ns,
                is_being_written=is_open or is_growing,
            )

    def _unpack(self, content: Content, limit: int, layers: int) -> Iterator[Content]:
        start = read_range(content.file, 0, 16)
        unpacker = next((_UNPACKERS[mark] for mark in _UNPACKERS if start.startswith(mark)), None)
        if unpacker is None and not start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            yield content
            return
        if layers == MAX_PACKING_LAYERS:
            raise refusal(content.name, f"it is packed more than {layers} times. Unpack it first.")
        content.file.seek(0)
        if unpacker is None:
            yield from self._unzip(content, limit, layers)
            return
        with _unpacking(content.name):
            stream = unpacker(content.file)
        yield from self._expanded(content, stream, limit, layers)

    def _unzip(self, content: Content, limit: int, layers: int) -> Iterator[Content]:
        with _unpacking(content.name):
            archive = zipfile.ZipFile(content.file)
        members = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        if "[Content_Types].xml" in members or "META-INF/manifest.xml" in members:
            raise refusal(content.name, "this is a spreadsheet or document. Save it as CSV.")
        names = self._data_files(content.name, list(members))
        total = sum(members[name].file_size for name in names)
        if total > limit:
            raise too_large(content.name, limit)
        for name in names:
            member = replace(
                content,
                name=f"{content.name}/{name}",
                origin=f"{content.origin}/{name}",
                inode=content.inode and f"{content.inode}/{name}",
            )
            with _unpacking(member.name):
                stream = archive.open(name)
            # Members share the limit, so that an archive of archives cannot multiply it.
            share = limit * members[name].file_size // max(total, 1)
            yield from self._expanded(member, stream, share, layers)

    def _expanded(
        self, packed: Content, stream: IO[bytes], limit: int, layers: int
    ) -> Iterator[Content]:
        with scratch_file() as copy:
            with _unpacking(packed.name):
                while piece := stream.read(PIECE_BYTES):
                    write_scratch(copy, piece)
                    if copy.tell() > limit:
                        break
                    self._progress(f"Unpacking {packed.name}", packed.file.tell(), packed.size)
            if copy.tell() > limit:
                raise too_large(packed.name, limit)
            yield from self._unpack(replace(packed, file=copy), limit, layers + 1)


@contextlib.contextmanager
def _unpacking(name: str) -> Iterator[None]:
    try:
        yield
    except _UNPACKING_ERRORS as error:
        raise refusal(
            name, f"cannot unpack it: {error}. It may be damaged or cut short; get a new copy."
        ) from None


def _digest(file: IO[bytes], size: int) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces(file, end=size):
        digest.update(piece)
    return digest.digest()


def _leads_out(link: str, seen: set[str]) -> bool:
    """Whether it leads to a folder that is neither in nor around those `seen`, which it joins."""
    target = os.path.realpath(link)
    if any(os.path.commonpath([target, one]) in (target, one) for one in seen):
        return False
    seen.add(target)
    return True


def _is_hidden(name: str) -> bool:
    """Hidden files, macOS's resource forks, and markers such as Spark's _SUCCESS."""
    path = PurePath(name)
    in_hiding = any(part.startswith((".", "__MACOSX", "_temporary")) for part in path.parts)
    return in_hiding or (path.name.startswith("_") and not path.suffix)


def _encodable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _why_missing(path: str) -> str:
    if "://" in path:
        return "ingest reads local files. Download it first, or pipe it in and name '-'."
    if glob.has_magic(path):
        return "no file matches this pattern."
    try:
        neighbours = os.listdir(Path(path).parent)
    except OSError:
        neighbours = []
    return f"no such file or folder.{suggestion(Path(path).name, neighbours)}"
