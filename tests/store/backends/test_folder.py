import errno
import os
import subprocess
import sys

import pytest

from newsreel.model.errors import StoreError
from newsreel.store.urls import open_store


def test_a_file_is_synced_before_it_is_named_and_its_folders_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "lake/a/b/c", []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, target.exists()))
    )
    open_store(tmp_path / "lake").put("a/b/c", [b"."])
    assert (target.stat().st_ino, False) in synced
    assert (tmp_path.stat().st_ino, False) in synced
    assert synced[-3:] == [(folder.stat().st_ino, True) for folder in target.parents[:3]]


def test_a_killed_writer_leaves_nothing_among_the_data_and_is_swept_up(tmp_path):
    program = (
        "import os, sys; from newsreel.store.urls import open_store\n"
        "def pieces(): yield bytes(100_000); os.kill(os.getpid(), 9)\n"
        "open_store(sys.argv[1]).put('news/a.gz', pieces())"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program, tmp_path])
    old, recent = (path for path in tmp_path.rglob("*") if path.is_file())
    assert old.is_relative_to(tmp_path / ".newsreel")
    store = open_store(tmp_path)
    assert list(store.list("")) == []
    os.utime(old, (0, 0))
    store.put("news/a.gz", [b"."])
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = open_store(tmp_path)
    store.put("a", [b"old"])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match=r"No space left on device\. Free some space"):
        store.put("a", [b"new"])
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"old"]


def test_a_root_that_is_a_file_is_an_error_and_not_an_empty_store(tmp_path):
    (tmp_path / "file").touch()
    store = open_store(tmp_path / "file")
    with pytest.raises(StoreError, match="Not a directory"):
        store.put("a", [b"."])
    with pytest.raises(StoreError, match="Not a directory"):
        list(store.list("news/"))


def test_deleting_removes_the_folders_that_it_empties(tmp_path):
    store = open_store(tmp_path)
    for path in ("news/date=1/hour=1/a", "news/date=2/a"):
        store.put(path, [b"."])
    store.delete("news/date=1/hour=1/a")
    assert os.listdir(tmp_path / "news") == ["date=2"]
