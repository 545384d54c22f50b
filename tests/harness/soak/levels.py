"""Whether a series stays level: the mean of its last third, against that of its middle third."""

import statistics
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
# The first third is for warming up. Brokers forget journals, consumers forget producers and etcd
# drops its history after ten minutes, so until then much grows by design.
LEAST_MINUTES = 30


class Tolerance(NamedTuple):
    """A series may rise by `share` of its level or by `amount`, whichever is more."""

    share: float
    amount: float
    unit: str = ""


TOLERANCES = {
    "memory": Tolerance(0.03, 3 * MIB, "MiB"),
    # A JVM takes more of the heap that it is allowed whenever it likes.
    "JVM memory": Tolerance(0.15, 0, "MiB"),
    "descriptors": Tolerance(0.10, 4),
    "threads": Tolerance(0.10, 3),
    # Spools, logs and checkpoints rise and fall, and a third holds no whole number of their cycles.
    "disk": Tolerance(0.25, 256 * KIB, "MiB"),
    "files": Tolerance(0.15, 10),
    # Spark deletes state once a minute, so their number follows its pace. A leak adds thousands.
    "state files": Tolerance(0.15, 300),
    "keys": Tolerance(0, 3),
    "key bytes": Tolerance(0.05, 2 * KIB, "KiB"),
    "keys each": Tolerance(0, 0.1),
}
_UNITS = {"": 1, "KiB": KIB, "MiB": MIB}


class Trend(NamedTuple):
    subject: str
    measure: str
    middle: float
    last: float
    limit: float

    @property
    def grew(self):
        return self.last > self.limit


def judge(subject, measure, values):
    third = max(1, len(values) // 3)
    last = statistics.fmean(values[-third:])
    middle = statistics.fmean(values[-2 * third : -third] or values)
    tolerance = TOLERANCES[measure]
    limit = middle + max(tolerance.share * middle, tolerance.amount)
    return Trend(subject, measure, middle, last, limit)


def table(trends):
    lines = [f"{'':42}{'MIDDLE':>9}{'LAST':>9}{'LIMIT':>9}"]
    for one in trends:
        unit = TOLERANCES[one.measure].unit
        name = f"{one.measure}, {unit}" if unit else one.measure
        figures = "".join(f"{n / _UNITS[unit]:9.1f}" for n in (one.middle, one.last, one.limit))
        lines.append(f"{one.subject:24}{name:18}{figures}{'  grew' if one.grew else ''}")
    return "\n".join(lines)
