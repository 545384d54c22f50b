"""Reads spools back from disk, and judges whether each can be trusted to testify."""

import collections
import logging

from newsreel.broker.replication.core.replica import Replica
from newsreel.broker.spool.disk import Disk
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.spool.file import FileHeader, Flag, Mark, SpoolFile, check_version
from newsreel.broker.spool.wal import WriteAheadLog
from newsreel.model.errors import DamagedDataError

log = logging.getLogger(__name__)


def recover_all(wal: WriteAheadLog) -> list[Spool]:
    """Every spool. If a later release wrote any file, it raises before it has touched one."""
    for name in wal.disk.names():
        check_version(wal.disk, name)
    wal.recover()
    names_by_epoch = collections.defaultdict(list)
    for name in wal.disk.names():
        names_by_epoch[name.partition("-")[0]].append(name)
    spools = (recover(wal, names) for _, names in sorted(names_by_epoch.items()))
    return [spool for spool in spools if spool is not None]


def recover(wal: WriteAheadLog, names: list[str]) -> Spool | None:
    """The spool in these files of one epoch, fenced: a restart never continues an epoch."""
    disk = wal.disk
    loaded = [found for name in sorted(names) if (found := _load(disk, name))]
    known = max((mark.known for *_, mark in loaded if mark), default=0)
    spool: Spool | None = None
    flags, whole = 0, False
    faults: list[str] = []
    # How many of them lie below the watermark, in files that say nothing of the end.
    early_faults = 0
    for file, header, index, mark in loaded:
        follows = spool is None or (spool.replica.index + 1, spool.replica.end) == (
            index,
            file.begin,
        )
        # A power cut may undo one deletion and not the next. Below the watermark that is harmless.
        if file.begin <= known:
            early_faults = len(faults)
        elif not follows:
            if whole and len(faults) == early_faults and mark is not None and not mark.size:
                # Power failed before this file, or the end of the last, was ever synced.
                disk.set_aside(file.name)
                continue
            faults.append(f"bytes are missing before {file.name}")
        replica = Replica(file.begin, header.append_state, index)
        spool = spool or Spool(wal, header, replica)
        spool.replica = replica
        for record in file.scan():
            replica.apply(record)
        spool.files.append(file)
        if mark is None or file.size < mark.size:
            faults.append(f"{file.name} is cut short or altered")
        flags = mark.flags if mark else 0
        whole = _outlasts_power_cuts(header, flags, wal) or (whole and not (mark and mark.size))
        same_boot = header.boot == disk.boot
    if spool is None:
        return None
    if flags & Flag.CONTINUED:
        faults.append("its last file is missing")
    if not (whole or same_boot):
        faults.append("the machine restarted before it was synced")
    if known < spool.files[0].begin:
        # A file is deleted only once the watermark is known to have passed it.
        faults.append("its first file is missing")
    if known > spool.replica.end:
        faults.append("it ends before its own watermark")
    spool.replica.known = min(known, spool.replica.end)
    spool.replica.fenced = True
    spool.intact, spool.knows_end = not faults, len(faults) == early_faults
    if faults:
        log.warning("The spool of %r may have lost bytes: %s.", spool.journal, faults[0])
    return spool


def _outlasts_power_cuts(header: FileHeader, flags: int, wal: WriteAheadLog) -> bool:
    """Whether a spool that ends with this file is sure to have all that it acknowledged."""
    if flags & Flag.SEALED:
        return True
    if not header.log:
        return header.sync
    return header.log == wal.id and (header.sync or bool(flags & Flag.LOGGED))


def _load(disk: Disk, name: str) -> tuple[SpoolFile, FileHeader, int, Mark | None] | None:
    """A crash while a file is made leaves no header. If it ever counted, its neighbours show it."""
    try:
        return SpoolFile.load(disk, name)
    except FileNotFoundError:
        pass
    except DamagedDataError as error:
        if disk.read(name, 0, 1):
            log.warning("Setting the spool file %s aside: %s.", name, error)
            disk.set_aside(name)
        else:
            disk.remove(name)
    return None
