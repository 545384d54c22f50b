"""The archives in releases/. Their bytes depend on nothing but the files' names and content."""

import gzip
import io
import tarfile
from pathlib import Path

import cramjam

_FOLDER = Path(__file__).parent / "releases"
_SUFFIX = ".tar.xz"
_MODIFIED = 1_600_000_000
_UNPACKERS = {".gz": gzip.decompress, ".zst": cramjam.zstd.decompress}


def releases():
    return sorted(path.name.removesuffix(_SUFFIX) for path in _FOLDER.glob(f"*{_SUFFIX}"))


def path_of(release):
    return _FOLDER / f"{release}{_SUFFIX}"


def pack(folder, target):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as tar:
        tar.add(folder, ".", filter=_anonymous)
    target.write_bytes(packed.getvalue())


def unpack(release, folder):
    with tarfile.open(path_of(release)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def files_with(folder, texts):
    """The files that hold any of these texts, compressed or not."""
    found = []
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        content = bytes(_UNPACKERS.get(path.suffix, bytes)(path.read_bytes()))
        if any(text.encode() in content for text in texts):
            found.append(str(path.relative_to(folder)))
    return found


def _anonymous(member):
    mode = 0o755 if member.isdir() else 0o644
    return member.replace(mtime=_MODIFIED, mode=mode, uid=0, gid=0, uname="", gname="", deep=False)
