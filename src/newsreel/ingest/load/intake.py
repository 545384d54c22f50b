"""Reads the files of a run, as far as it takes to tell whether they may have new rows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

from newsreel.ingest.load.entries import Load, Moved
from newsreel.ingest.load.history import History
from newsreel.ingest.load.kinship import Kin
from newsreel.ingest.load.places import Places
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content
from newsreel.ingest.read.digests import byte_digests
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.read.sources import Sources
from newsreel.ingest.report import FileReport, IngestReport, Progress, refusal


class Intake:
    """A file that is byte for byte what it was is not even parsed, unless flags may differ.

    Its load is in `unchanged`, and in `moves` if it was found in another place.
    """

    def __init__(self, options: IngestOptions, report: IngestReport, progress: Progress) -> None:
        self._options = options
        self._report = report
        self._progress = progress
        self._sources = Sources(options, report.warnings, progress)
        self._empty: list[FileReport] = []
        self._sizes: list[int] = []
        self.places = Places(options, self._sources)
        self.scans: list[ScannedFile] = []
        self.unchanged: list[Load] = []
        self.moves: list[Moved] = []

    def read(
        self, files: Sequence[str | os.PathLike[str]], scratch: IO[bytes], draft: History
    ) -> None:
        self._sizes = sorted({load.size for load in draft.loads.values()})
        for content in self._sources.contents(files):
            self._take(content, scratch, draft)
        if len(self._empty) == len(self._report.files):
            raise refusal(self._empty[0].name, "it is empty. Check how it was exported.")

    def _take(self, content: Content, scratch: IO[bytes], draft: History) -> None:
        kin, report = Kin(draft, self.places, self._options), FileReport(content.name)
        if not self._options.allow_changed and (load := kin.unchanged(content)):
            self._report.files.append(report)
            report.already_there = load.rows
            self.unchanged.append(load)
            if move := kin.move(load, content):
                self.moves.append(move)
                draft.add(move)
            return
        digests = byte_digests(content, self._sizes)
        self.places.note(content, digests)
        for load in draft.last_at(content.origin) if content.inode else ():
            # A log's last rows before it was rotated must not depend on when this runs.
            paths = self.places.left_behind(content, load)
            for rotated in Sources(self._options, [], self._progress).contents(paths):
                self._take(replace(rotated, root=content.root), scratch, draft)
        self._report.files.append(report)
        if content.size:
            scan = ScannedFile(content, digests, scratch, self._options, report, self._progress)
            self.scans.append(scan)
        else:
            self._empty.append(report)
            report.warnings.append("it is empty.")
