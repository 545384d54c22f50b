"""The numbers and times that anyone was told of a journal of lines, and what must hold of them."""

import itertools

from newsreel.broker.replication.core.takeover import RESET_MARGIN_BYTES


class Numbering:
    def __init__(self):
        # Of each seek, the byte that it found and the number there.
        self.marks = set()
        # Runs of bytes with one time: begin, end and time.
        self._runs = set()

    def saw_mark(self, mark):
        self.marks.add((mark.sought, mark.number))
        if mark.time:
            self._runs.add((mark.sought, mark.sought + 1, mark.time))

    def saw_times(self, chunk):
        offsets, micros = chunk.times.offsets, chunk.times.micros
        self._runs.update(zip(offsets, [*offsets[1:], chunk.end], micros, strict=True))

    def faults(self, records_between):
        """Pairs of a rule and how it was broken. `records_between` gives None across lost bytes."""
        for (begin, first), (end, last) in itertools.pairwise(sorted(self.marks)):
            count = records_between(begin, end)
            if last < first or (count is not None and last - first != count):
                yield (
                    "wrong number",
                    f"{first} at {begin}, {last} at {end}, and {count} between",
                )
        reached, latest = 0, 0
        for begin, end, time in sorted(self._runs):
            if begin // RESET_MARGIN_BYTES > (reached - 1) // RESET_MARGIN_BYTES:
                latest = 0  # The last time was lost with the spools.
            if begin < reached and time != latest:
                yield "two times", f"offset {begin} had the times {latest} and {time}"
            elif time < latest:
                yield "time goes back", f"offset {begin} has the time {time}, after {latest}"
            reached, latest = max(reached, end), time
