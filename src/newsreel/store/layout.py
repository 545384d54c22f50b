"""Where in a journal's folder its files lie, so that a few can be listed without the rest. No I/O.

A store lists by path. Within one folder that is by offset, and the template says which folder.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.postfix import render_postfix
from newsreel.model.spec import FragmentSpec
from newsreel.store.address import parse_address

DAY_SECONDS = 86400.0
# How far brokers' clocks may differ, and how late an upload may be, before a guess goes wrong.
_SLACK_SECONDS = 300.0
_MOST_FOLDERS = 8
# Further than a journal gets between two listings.
_FAR_BYTES = 1 << 50


class Window(NamedTuple):
    """The paths within a journal's folder from `after` to `until`; "" sets no bound.

    Its listing ends early with the first whole page that gets as far as the offset `enough`.
    """

    after: str = ""
    until: str = ""
    enough: int = LAST_OFFSET


class Layout:
    def __init__(self, journal: str, spec: FragmentSpec) -> None:
        self._journal = journal
        self._template = spec.path_postfix_template
        self._oldest_append_seconds = spec.flush_interval + _SLACK_SECONDS

    @property
    def ordered(self) -> bool:
        """Whether a later file always has a later path."""
        return _is_ordered(self._template)

    def since(self, offset: int, time: float, now: float) -> list[Window]:
        """Where files lie that begin at or after this offset and time; [] if in too many places."""
        if self.ordered:
            far = self._place(min(offset + _FAR_BYTES, LAST_OFFSET - 1), now + DAY_SECONDS)
            return [Window(self._place(offset, time), far)]
        if not _goes_by_minutes(self._template) or now - time > _MOST_FOLDERS * DAY_SECONDS:
            return []
        folders: dict[str, None] = {}
        step = 3600 if _goes_by_hours(self._template) else 60
        for moment in range(int(time) // step * step, int(now + _SLACK_SECONDS), step):
            folders[_folder(self._template, self._journal, offset, offset + 1, moment)] = None
            if len(folders) > _MOST_FOLDERS:
                return []
        return [in_folder(folder, offset, LAST_OFFSET) for folder in folders]

    def after(self, last: Fragment, none_until: float, now: float) -> list[Window]:
        """Where the files lie that follow `last`, of which none was stored before `none_until`.

        It is [] if there is no telling, as when `last` was named by another template.
        """
        path = _path_in_journal(last)
        if _shape(path) != _shape(self._place(last.end, now)):
            return []
        if not self.ordered:
            begun = max(last.mod_time, none_until) - self._oldest_append_seconds
            return self.since(last.end, min(begun, now), now)
        [window] = self.since(last.end, min(last.mod_time, now) - _SLACK_SECONDS, now)
        return [window._replace(after=min(window.after, path))] if path < window.until else []

    def newest(self, offset: int, now: float) -> list[Window]:
        """Where the files lie that were stored just now, from this offset on."""
        return self.since(offset, now - self._oldest_append_seconds, now)

    def around(self, offset: int, now: float) -> Iterator[Window]:
        """Guesses at where the file with this offset lies, each further back than the last."""
        if not self.ordered:
            yield from self.newest(0, now)
            return
        until = ""
        for step in range(8):
            back = max(0, offset - (4096 << 4 * step))
            [window] = self.since(back, now - 3600 * 4**step, now)
            if window.after != until:
                yield Window(window.after, until or window.until)
            until = window.after

    def _place(self, offset: int, time: float) -> str:
        return _place(self._template, self._journal, offset, max(time, 0))


def exactly(journal: str, files: Iterable[tuple[int, int, str, float]]) -> list[Window]:
    """Where files lie, given in order by their begin, end, template and time of first append."""
    spans: dict[str, tuple[int, int]] = {}
    for begin, end, template, time in files:
        folder = _folder(template, journal, begin, end, time)
        spans[folder] = spans.get(folder, (begin, end))[0], end
    return [in_folder(folder, *span) for folder, span in spans.items()]


def in_folder(folder: str, begin: int, end: int) -> Window:
    return Window(f"{folder}{begin:016x}", f"{folder}{end:016x}")


def _folder(template: str, journal: str, begin: int, end: int, time: float) -> str:
    postfix = render_postfix(
        template, journal=journal, begin=begin, end=end, first_append_time=time
    )
    return postfix and f"{postfix}/"


def _place(template: str, journal: str, offset: int, time: float) -> str:
    return f"{_folder(template, journal, offset, offset + 1, time)}{offset:016x}"


def _path_in_journal(file: Fragment) -> str:
    folder = f"{file.journal}/"
    if not file.path.startswith(folder):
        folder = parse_address(file.store).rewrite(folder)
    return file.path.removeprefix(folder)


def folder_in_journal(file: Fragment) -> str:
    path = _path_in_journal(file)
    return path[: path.rfind("/") + 1]


def _shape(path: str) -> str:
    return re.sub(r"[^\W_]+", "", path[: path.rfind("/") + 1])


def _moment(*parts: int) -> float:
    year, month, day, hour, minute, second = parts
    return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()


# Where a part of a time gains a digit, or starts again, or its name sorts before the last one's.
_TURNS = [
    *(_moment(2031, month, 1, 0, 0, 0) for month in range(1, 13)),
    *(_moment(2031, 1, day, 0, 0, 0) for day in range(2, 11)),
    *(_moment(2031, 1, 1, hour, 0, 0) for hour in (1, 10, 12, 13)),
    *(_moment(2031, 1, 1, 0, minute, 0) for minute in (1, 10)),
    *(_moment(2031, 1, 1, 0, 0, second) for second in (1, 10)),
    _moment(2031, 4, 10, 0, 0, 0),
]


@functools.lru_cache(maxsize=256)
def _is_ordered(template: str) -> bool:
    place = functools.partial(_place, template, "journal")
    offsets = [base**power for base in (10, 16) for power in range(1, 15)]
    return all(place(0, time - 0.001) <= place(0, time) for time in _TURNS) and all(
        place(offset - 2, _TURNS[0]) < place(offset, _TURNS[0]) for offset in offsets
    )


@functools.lru_cache(maxsize=256)
def _goes_by_minutes(template: str) -> bool:
    """Whether all the files of a minute share a folder."""
    folder = functools.partial(_folder, template, "journal")
    return folder(0, 1, _TURNS[0]) == folder(1 << 40, 1 << 41, _TURNS[0] + 59.5)


@functools.lru_cache(maxsize=256)
def _goes_by_hours(template: str) -> bool:
    folder = functools.partial(_folder, template, "journal", 0, 1)
    return folder(_TURNS[0]) == folder(_TURNS[0] + 3540)
