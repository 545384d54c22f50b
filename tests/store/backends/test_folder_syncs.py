"""A folder store syncs the folders above a file only when they may hold something new."""

import os

from newsreel.store.backends import folder
from newsreel.store.urls import open_store


def test_a_folder_is_synced_again_only_after_it_changed_or_while_it_may_have(tmp_path, monkeypatch):
    store, above, synced = open_store(tmp_path), tmp_path / "a", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))

    def syncs_above(path):
        synced.clear()
        store.put(path, [b"."])
        assert (tmp_path / path).parent.stat().st_ino in synced
        return above.stat().st_ino in synced

    monkeypatch.setattr(folder, "_SETTLED_SECONDS", 3600)
    assert [syncs_above(f"a/b/{n}") for n in range(2)] == [True, True]
    monkeypatch.setattr(folder, "_SETTLED_SECONDS", -3600)
    assert [syncs_above(f"a/b/{n}") for n in range(2)] == [True, False]

    # Another writer makes a folder, at a later tick of the clock, and dies before it syncs.
    before = above.stat().st_ctime
    (above / "c").mkdir()
    while above.stat().st_ctime == before:
        above.touch()
    assert syncs_above("a/c/0")
