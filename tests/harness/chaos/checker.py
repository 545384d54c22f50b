"""Compares what clients were told with what the store holds. It uses no code of newsreel's."""

import gzip
import hashlib
import re
import zlib
from dataclasses import dataclass

from tests.harness.chaos.history import HEADER, Outcome

_FILE_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})-([0-9a-f]{40})\.(raw|gz)")
# A hole up to this size is filled with zeros, so that what follows it is still checked.
_LARGEST_HOLE_BYTES = 1 << 28


@dataclass(frozen=True)
class Violation:
    rule: str
    detail: str

    def __str__(self):
        return f"{self.rule}: {self.detail}"


def check_journal(history, store):
    """Every broken promise. Brokers must have stopped cleanly, so that the store has it all."""
    audit = _Audit(history)
    audit.read_files(store / history.journal)
    audit.replay()
    audit.check_outcomes()
    audit.check_refusals()
    audit.check_heads()
    audit.check_readings()
    audit.check_gaps()
    audit.check_numbering()
    return audit.violations


def check_survival(histories, folders):
    """The acknowledged appends that no file in these folders has a trace of, in any format.

    This judges a run that got stuck, whose store is incomplete.
    """
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    traces = {header[0] for path in files for header in HEADER.finditer(_decompress(path))}
    return [
        Violation("lost", f"{history.journal}: {append} is on no disk, and not in the store")
        for history in histories
        for append in history.appends
        if append.outcome == Outcome.ACKNOWLEDGED and HEADER.match(append.content)[0] not in traces
    ]


def check_leftovers(logs, data_folders):
    """What the stopped brokers left behind."""
    violations = []
    for log in logs:
        text = log.read_text(errors="replace")
        if count := text.count("Traceback (most recent call last)"):
            violations.append(Violation("traceback", f"{log} has {count}"))
    for folder in data_folders:
        if left := sorted(path.name for path in (folder / "spool").iterdir() if _is_left(path)):
            violations.append(Violation("spool left", f"{folder} still has {', '.join(left)}"))
    return violations


def _is_left(path):
    """The write-ahead log stays, but must be empty of appends."""
    return path.suffix != ".wal" or HEADER.search(path.read_bytes())


class _Audit:
    def __init__(self, history):
        self.violations = []
        self._history = history
        self._content = bytearray()
        self._file_ends = []
        self._landed = {}
        # The registers at each offset where an append ends.
        self._registers = {0: {}}

    def _report(self, rule, detail):
        self.violations.append(Violation(rule, f"{self._history.journal}: {detail}"))

    def read_files(self, folder):
        for path in sorted(folder.glob("*")):
            if name := _FILE_NAME.fullmatch(path.name):
                begin, end = int(name[1], 16), int(name[2], 16)
                data = _decompress(path)
                if len(data) != end - begin or hashlib.sha1(data).hexdigest() != name[3]:
                    self._report("misnamed file", f"{path.name} does not hold what it says")
                self._add_file(path.name, begin, data)
            else:
                self._report("misnamed file", f"{path.name} is not a fragment")

    def _add_file(self, name, begin, data):
        content = self._content
        if begin > len(content):
            self._report("hole", f"no file has offsets {len(content)} to {begin}")
            if begin - len(content) > _LARGEST_HOLE_BYTES:
                return
            content += bytes(begin - len(content))
        shared = content[begin : begin + len(data)]
        if shared:
            self._report("overlap", f"{name} begins before {len(content)}")
            if not data.startswith(shared):
                self._report("two contents", f"{name} differs from the file that it overlaps")
        content += data[len(shared) :]
        self._file_ends.append(begin + len(data))

    def replay(self):
        """Walk the journal append by append, as a single correct broker would have made it."""
        submitted = {(one.writer, one.number): one for one in self._history.appends}
        content, offset, registers, latest = self._content, 0, {}, {}
        while offset < len(content):
            header = HEADER.match(content, offset)
            append = header and submitted.get((header[1].decode(), int(header[2])))
            if not append or not content.startswith(expected := append.content, offset):
                self._report("foreign bytes", f"no whole append begins at {offset}")
                following = HEADER.search(content, offset + 1)
                offset = following.start() if following else len(content)
                continue
            self._check_landing(append, offset, registers, latest.get(append.writer, -1))
            self._landed.setdefault(
                (append.writer, append.number), (offset, offset + len(expected))
            )
            latest[append.writer] = append.number
            if append.set_registers:
                registers = registers | append.set_registers
            offset += len(expected)
            self._registers[offset] = registers
        for end in self._file_ends:
            if end not in self._registers:
                self._report("split append", f"a file ends at {end}, where no append does")

    def _check_landing(self, append, offset, registers, latest):
        if earlier := self._landed.get((append.writer, append.number)):
            self._report("duplicated", f"{append} is at {earlier[0]} and at {offset}")
        elif append.number < latest:
            self._report("reordered", f"{append} is at {offset}, after that writer's {latest}")
        if offset < append.floor:
            self._report("reordered", f"{append} is at {offset}, but came after {append.floor}")
        if append.offset not in (None, offset):
            self._report("condition ignored", f"{append} is at {offset}, not {append.offset}")
        if not _accepts(append, registers):
            self._report("condition ignored", f"{append} at {offset} met {registers}")

    def check_outcomes(self):
        for append in self._history.appends:
            span = self._landed.get((append.writer, append.number))
            if append.outcome == Outcome.REFUSED and span:
                self._report("refused but present", f"{append} is at {span}")
            elif append.outcome == Outcome.ACKNOWLEDGED and span is None:
                self._report("lost", f"{append} is not at {append.span}, nor anywhere else")
            elif append.outcome == Outcome.ACKNOWLEDGED and span != append.span:
                self._report("moved", f"{append} is at {span}, not {append.span}")

    def check_refusals(self):
        """A condition may fail only on a state that the journal had after it was submitted."""
        last_held = {_frozen(registers): end for end, registers in self._registers.items()}
        for append in self._history.appends:
            head, registers = append.found_head, append.found_registers
            if head is not None and (
                head == append.offset or head < append.floor or head not in self._registers
            ):
                self._report("wrongly refused", f"{append} for {append.offset} found {head}")
            if registers is not None and (
                _accepts(append, registers) or last_held.get(_frozen(registers), -1) < append.floor
            ):
                self._report("wrongly refused", f"{append} found {registers}")

    def check_heads(self):
        for head in self._history.heads:
            if head.offset < head.floor:
                self._report("stale head", f"{head.offset}, once {head.floor} was committed")
            if head.registers != (true := self._registers.get(head.offset)):
                self._report("false head", f"{head.offset} with {head.registers}, not {true}")

    def check_readings(self):
        content = memoryview(self._content)
        for reader, reading in self._history.readings.items():
            offset = 0
            for span in reading.spans:
                if span.begin != offset:
                    self._report("broken read", f"{reader} went from {offset} to {span.begin}")
                if zlib.crc32(content[span.begin : span.end]) != span.crc:
                    where = f"{span.begin} to {span.end}"
                    self._report("two contents", f"{reader} and the store differ in {where}")
                offset = span.end
            if offset != len(content):
                self._report("broken read", f"{reader} ended at {offset}, not {len(content)}")

    def check_numbering(self):
        content = self._content

        def records_between(begin, end):
            lines = content[content.rfind(b"\n", 0, begin) + 1 : end].split(b"\n")[:-1]
            return sum(bool(line.strip()) for line in lines)

        for rule, detail in self._history.numbering.faults(records_between):
            self._report(rule, detail)

    def check_gaps(self):
        for begin, end in self._history.gaps:
            self._report("gap", f"brokers list {begin} to {end} as missing")


def _decompress(path):
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return b""


def _accepts(append, registers):
    return not registers or (append.check_registers or {}).items() <= registers.items()


def _frozen(registers):
    return frozenset(registers.items())
