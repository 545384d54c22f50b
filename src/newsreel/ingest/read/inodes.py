"""What Linux knows of a file besides its bytes: which it is, and whether it is still written."""

import ctypes
import fcntl
import os
import signal
import struct

_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_STATX_BASIC_STATS, _STATX_BTIME = 0x7FF, 0x800
# The mask of what is known, the inode, and the times of birth and of the last write.
_STATX = struct.Struct("=I28xQ40xqI20xqI132x")
# NFS and SMB refuse a lease on any file that their server has not delegated.
_REMOTE_FILE_SYSTEMS = (0x6969, 0xFF534D42, 0xFE534D42)
_libc = ctypes.CDLL(None, use_errno=True)


def inode_of(file: int | str) -> str:
    """A mark that an open file or a path keeps when it is renamed. Empty if there is no such file.

    The next file often gets a deleted one's number, so the time of birth is part of it. Where the
    file system has none, the time of the last write stands in, and the mark lasts until the next.
    """
    buffer = ctypes.create_string_buffer(_STATX.size)
    where = (
        (file, b"", _AT_EMPTY_PATH) if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file), 0)
    )
    if _libc.statx(*where, _STATX_BASIC_STATS | _STATX_BTIME, buffer):
        return ""
    known, number, *times = _STATX.unpack(buffer.raw)
    seconds, nanoseconds = times[:2] if known & _STATX_BTIME else times[2:]
    return f"{number}@{seconds}.{nanoseconds:09}"


def is_open_for_writing(descriptor: int) -> bool:
    """Linux refuses a read lease on such a file. Of another user's file it tells only root."""
    try:
        # A writer that comes during the lease is announced by a signal, which must be harmless.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        status = (ctypes.c_ulong * 32)()
        _libc.fstatfs(descriptor, status)
        return isinstance(error, BlockingIOError) and status[0] not in _REMOTE_FILE_SYSTEMS
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
