"""Decides which rows of a file are new, and refuses a file that can be read in two ways."""

import secrets
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from newsreel.client.tables import Table
from newsreel.ingest.load.entries import Load, Moved, pack_bits
from newsreel.ingest.load.history import History
from newsreel.ingest.load.kinship import Kinship, Prefix
from newsreel.ingest.load.overlap import Overlap
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.digests import CHANCE_BYTES
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.report import counted, refusal
from newsreel.ingest.types.columns import convert
from newsreel.ingest.types.plan import FilePlan

_MAX_LEFT_OUT_BYTES = 1 << 20
_CHOICES = (
    "If rows repeat, as in a copy or a new export, pass --repeats skip to add only those that "
    "the table lacks. If they are new and only look alike, pass --repeats add."
)

# Compares the file with the rows of these loads. It gives None if those can no longer be read.
Compare: TypeAlias = Callable[[list[Load]], Overlap | None]


class Start(NamedTuple):
    """The rows before `row` belong to `load` and the loads before it. The others are a `Load`'s."""

    row: int = 0
    load: Load | None = None
    continues: str = ""
    repeats: tuple[str, ...] = ()
    abandons: tuple[str, ...] = ()
    left_out: bytes = b""
    left_out_rows: int = 0
    move: Moved | None = None

    def is_news(self, scan: ScannedFile) -> bool:
        """A copy with no new rows gets a load too, so that nobody is asked about it again."""
        return self.row < scan.spill.rows or bool(self.repeats)


def begun_by(kin: Kinship, options: IngestOptions) -> Prefix | None:
    """The load that the file goes on from, as far as that is known before its types are."""
    if options.repeats == "skip" and kin.likeness and kin.prefixes:
        return kin.prefixes[0]
    return kin.own


def find_start(
    scan: ScannedFile, kin: Kinship, history: History, options: IngestOptions, compare: Compare
) -> Start:
    if kin.is_overtaken:
        return Start(scan.spill.rows)
    continues = kin.own.load.id if kin.own else ""
    start = _after(kin.own, scan, options)._replace(continues=continues, move=kin.move)
    if options.repeats == "add" or (kin.replaced and options.allow_changed and not options.repeats):
        return start
    accounted = {prefix.load.id for prefix in kin.prefixes}
    accounted.update(load.id for load in history.chain(start.load))
    others = [load for load in kin.relatives if load.has_rows and load.id not in accounted]
    unfinished = [load for load in others if load.id not in history.ends]
    is_partial = bool(unfinished)
    if kin.own:
        doubt = kin.likeness or _doubt_of_growth(scan, kin, start.row, others, is_partial, compare)
    else:
        doubt = kin.likeness or _doubt_of_change(kin, is_partial, compare)
    if not doubt:
        return start
    if options.repeats is None:
        raise refusal(scan.report.name, f"{doubt}. {_CHOICES}")
    start = _after(next(iter(kin.prefixes), None), scan, options)._replace(
        continues=continues, repeats=_one_of_each_family(kin, history)
    )
    if start.row == scan.spill.rows or not others:
        return start
    if unfinished and not options.allow_changed:
        raise refusal(
            scan.report.name,
            f"it repeats rows of {unfinished[0].origin}, whose ingest is under way or was "
            "interrupted. Let that one end, or run it again. If it cannot end because its file has "
            "changed or is gone, pass --allow-changed as well, to go on from the rows it added.",
        )
    start = start._replace(abandons=tuple(load.id for load in unfinished))
    return _without_repeats(scan, start, compare(kin.relatives), others)


def new_load(scan: ScannedFile, start: Start, plan: FilePlan | None, table: Table | None) -> Load:
    """It has no journals yet. Without a plan it has no rows either, and `start.load`'s columns."""
    rows, version = scan.spill.rows, table.record.version if table and table.record else 1
    digests = scan.row_digests.of([1, rows - 1, rows])
    like = plan or start.load
    assert like is not None
    last_rows = scan.spill.blocks(rows - 1) if scan.ends_mid_line else ()
    return Load(
        id=secrets.token_hex(8),
        origin=scan.origin,
        inode=scan.inode,
        modified_ns=scan.modified_ns,
        size=scan.size,
        bytes_digest=scan.byte_digests[scan.size],
        first_row=start.row,
        rows=rows,
        first_row_digest=digests[1],
        rows_digest=digests[rows],
        whole_rows_digest=digests[rows - 1] if scan.ends_mid_line else None,
        is_last_row_bad=any(convert(row, like.columns)[1] for _, row in last_rows),
        has_line_waiting=scan.has_line_waiting,
        opening_digest=scan.row_digests.opening,
        sample=scan.row_digests.sample(start.row),
        continues=start.continues,
        repeats=start.repeats,
        abandons=start.abandons,
        left_out=start.left_out,
        folders=scan.spill.constants,
        columns=like.columns,
        key=like.key,
        journals=[],
        bad_rows_journal=None,
        table=table.record.id if table and table.record else "",
        named_at=like.versions_in(table)[0] if isinstance(like, Load) and table else version,
        dealt_at=version,
    )


def _after(prefix: Prefix | None, scan: ScannedFile, options: IngestOptions) -> Start:
    if prefix and prefix.is_cut and not options.allow_changed:
        raise refusal(
            scan.report.name,
            f"its last line was half written when it was ingested, so the table has row "
            f"{prefix.load.rows:,} cut short, and a row cannot be taken back. Delete the table and "
            "load it again, with --last-line wait for as long as files are being written. Or "
            "pass --allow-changed to add the whole row beside the cut one.",
        )
    return Start(*prefix) if prefix else Start()


def _one_of_each_family(kin: Kinship, history: History) -> tuple[str, ...]:
    ids = []
    linked: set[str] = set()
    for load in kin.relatives:
        if load.id not in linked:
            ids.append(load.id)
            linked.update(one.id for one in history.family([load]))
    return tuple(ids)


def _doubt_of_growth(
    scan: ScannedFile,
    kin: Kinship,
    row: int,
    others: list[Load],
    is_partial: bool,
    compare: Compare,
) -> str:
    """A file and its copy may both grow by the same rows."""
    if kin.prefixes[0].rows > row:
        return f"it has grown by the same rows as {kin.prefixes[0].load.origin}"
    if row == scan.spill.rows or not others:
        return ""
    overlap = None if is_partial else compare(kin.relatives)
    if overlap is None:
        return f"it shares rows with {others[0].origin}, whose rows the table no longer all has"
    count = int(overlap.is_shared[row:].sum())
    return f"{counted(count, 'new row')} of it came from {others[0].origin} too" * bool(count)


def _doubt_of_change(kin: Kinship, is_partial: bool, compare: Compare) -> str:
    """Another file in the place of one that was ingested is a new export of it, or the next."""
    if kin.replaced is None:
        return ""
    overlap = None if is_partial else compare(kin.relatives)
    changed = f"it has changed since it was ingested with {counted(kin.replaced.rows, 'row')}"
    if overlap is None:
        return "" if kin.is_rotated else f"{changed}, not all of which are there to compare it with"
    count = int(overlap.is_shared.sum())
    if kin.is_rotated and count * 2 <= overlap.earlier_rows and overlap.size <= CHANCE_BYTES:
        return ""
    if count:
        return f"{changed}, and the table already has {counted(count, 'row')} of it"
    if overlap.identifier:
        return f"{changed}, but has the same values of {overlap.identifier!r}, as if it was edited"
    return ""


def _without_repeats(
    scan: ScannedFile, start: Start, overlap: Overlap | None, others: list[Load]
) -> Start:
    if overlap is None:
        raise refusal(
            scan.report.name,
            f"cannot tell which of its rows repeat those of {others[0].origin}: they were pruned "
            "or lost, or are in other columns. Take them out of the file, and pass --repeats add.",
        )
    is_shared = overlap.is_shared[start.row :]
    if len(bits := pack_bits(is_shared)) > _MAX_LEFT_OUT_BYTES:
        raise refusal(
            scan.report.name,
            "its new rows are so scattered that marking them would take over 1 MiB of the ledger. "
            "Sort the file as it was before, or ingest it into a new table.",
        )
    return start._replace(left_out=bits, left_out_rows=int(is_shared.sum()))
