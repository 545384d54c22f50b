"""Any sequence of growing, moving, copying and rewriting ends with each row once, or a refusal.

INGEST_SEEDS sets the number of sequences.
"""

import collections
import contextlib
import gzip
import itertools
import json
import os
import random
from pathlib import Path

import pytest

from newsreel.ingest import RefusedFileError
from tests.ingest.load.test_exactly_once import InterruptError, meddled

SEEDS = range(int(os.environ.get("INGEST_SEEDS", "4")))


class Folder:
    """Files, and the rows that they hold. A row is its serial number, whichever files have it."""

    def __init__(self, table, seed, value_of):
        self.table, self.rng, self.value_of = table, random.Random(seed), value_of
        self.is_csv = seed % 2
        self.files = {}
        self.serials, self.names = itertools.count(), itertools.count()
        self.ingested = collections.Counter()
        self.copies = 1
        self.sequels = [self.grow, self.move, self.rotate, self.create]

    def path(self):
        return self.table.folder / f"file{next(self.names)}x.{'csv' if self.is_csv else 'jsonl'}"

    def rows(self):
        rows = [next(self.serials) for _ in range(self.rng.randint(1, 4))]
        return [row for row in rows for _ in range(self.rng.randint(1, self.copies))]

    def write(self, path, rows, replacing=False):
        values = map(self.value_of, rows)
        lines = ["v", *values] if self.is_csv else (json.dumps({"v": v}) for v in values)
        data = "".join(line + "\n" for line in lines).encode()
        target = path.with_name(".new") if replacing else path
        target.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        target.replace(path)
        self.files[path] = rows

    def create(self, _):
        self.write(self.path(), self.rows())

    def grow(self, path):
        self.write(path, self.files[path] + self.rows())

    def move(self, path):
        if path.suffix != ".gz":
            self.files[path.rename(self.path())] = self.files.pop(path)

    def rotate(self, path):
        if path.suffix in (".csv", ".jsonl"):
            aside, rows = path.with_name(f"{path.name}.{next(self.names)}"), self.files[path]
            match self.rng.choice(["rename", "compress", "truncate"]):
                case "rename":
                    self.files[path.rename(aside)] = rows
                case "compress":
                    self.write(aside.with_name(aside.name + ".gz"), rows)
                    path.unlink()
                case "truncate":
                    self.write(aside, rows)
            self.write(path, self.rows())

    def copy(self, path):
        others = [other for other in self.files if other != path]
        target = self.rng.choice(others) if others and self.rng.random() < 0.2 else self.path()
        self.write(target, list(self.files[path]))

    def rewrite(self, path):
        old, new = self.files[path], self.rows()
        some = self.rng.sample(old, self.rng.randint(1, len(old)))
        rows = self.rng.choice([new + old, some, some + new, old[1:] + new, old[:1], new])
        self.write(path, rows, replacing=self.rng.random() < 0.5)

    def delete(self, path):
        path.unlink()
        del self.files[path]

    def grow_by_halves(self, path):
        """A run comes while the writer is in the middle of a line."""
        if path.suffix == ".gz":
            return
        self.ingest([path], self.answer)
        size, rows = path.stat().st_size, self.files[path]
        self.write(path, rows + self.rows()[:1])
        line = path.read_bytes()[size:]
        cut = self.rng.randrange(1, len(line) - 1)
        with path.open("r+b", buffering=0) as file:
            file.truncate(size + cut)
            assert self.table.ingest(path).added == 0
            file.seek(size + cut)
            file.write(line[cut:])

    def interrupt(self, path):
        """A run stops at some append, and its file may grow or move before the next."""
        with contextlib.suppress(InterruptError):
            table = meddled(self.table, self.rng.randint(1, 4))
            table.ingest(path, partitions=2, repeats=self.answer)
        others = self.files.keys() - {path}
        self.rng.choice(self.sequels)(path)
        self.ingest(sorted(self.files.keys() - others), self.answer, is_resumed=True)

    def ingest(self, paths, answer, is_resumed=False):
        """Whether it was refused at first. Then `answer` is the right one."""
        before, was_refused = self.table.rows(), False
        try:
            report = self.table.ingest(*paths, partitions=2)
        except RefusedFileError as error:
            assert f"--repeats {answer}" in str(error)  # noqa: PT017
            assert is_resumed or self.table.rows() == before
            report = self.table.ingest(*paths, partitions=2, repeats=answer)
            was_refused = True
        # Besides those named, a run reads what was put aside from them.
        read = {*paths, *(Path(file.name) for file in report.files)}
        for path in read:
            self.ingested |= collections.Counter(self.files[path])
        expected = collections.Counter(map(self.value_of, self.ingested.elements()))
        assert collections.Counter(self.table.column("v")) == expected
        return was_refused

    def change(self, changes):
        change = self.rng.choice(changes) if self.files else self.create
        change(self.rng.choice(list(self.files) or [None]))

    def run(self, changes, answer):
        self.answer = answer
        changes = [*changes, self.grow_by_halves, self.interrupt]
        for _ in range(24):
            self.change(changes)
            if self.files and self.rng.random() < 0.5:
                count = self.rng.randint(1, len(self.files))
                self.ingest(self.rng.sample(list(self.files), count), answer)


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_that_chance_cannot_repeat_land_once_whatever_becomes_of_their_files(table, seed):
    folder = Folder(table, seed, lambda row: f"r{row}" + "x" * 1100)
    changes = [folder.create, folder.grow, folder.move, folder.rotate, folder.delete]
    folder.run([*changes, folder.copy, folder.rewrite], "skip")


@pytest.mark.parametrize("seed", SEEDS)
def test_files_that_only_grow_move_and_rotate_are_never_refused(table, seed):
    folder = Folder(table, seed, lambda row: f"r{row}")
    for _ in range(12):
        folder.change([folder.create, folder.grow])
        folder.change([folder.grow, folder.move, folder.rotate])
        assert not folder.ingest(folder.rng.sample(list(folder.files), len(folder.files)), "skip")


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_that_are_equal_by_chance_all_count(table, seed):
    folder = Folder(table, seed, lambda row: random.Random(row).choice(["tea", "cake", "jam"]))
    folder.run([folder.create, folder.create, folder.grow, folder.move, folder.delete], "add")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_row_that_a_file_has_several_times_lands_as_often(table, seed):
    folder = Folder(table, seed, lambda row: f"r{row}")
    # Nothing links a short file to its past if it is replaced and moved between two runs.
    folder.copies, folder.sequels = 3, [folder.grow]
    folder.run([folder.grow, folder.rewrite, folder.rewrite], "skip")
