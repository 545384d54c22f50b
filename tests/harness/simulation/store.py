"""A store in memory, with the signatures of `newsreel.store.fragments`, and room for notes."""

import hashlib

from newsreel.model.errors import BlobNotFoundError, DamagedDataError, StoreError
from newsreel.model.fragment import Fragment, fragment_path
from newsreel.store.base import Blob


class MemoryStore:
    def __init__(self, scheduler, weather, on_stored):
        self.files = {}
        self.down_until = 0.0
        self.last_landing = 0.0
        self.notes = {}
        self._scheduler = scheduler
        self._weather = weather
        self._on_stored = on_stored

    def list_fragments(self, store_urls, journal, window=None):
        self._check_reachable()
        own = (fragment for fragment in self.files if fragment.journal == journal)
        found = (fragment for fragment in own if window is None or _is_in(fragment, window))
        return sorted(found, key=lambda fragment: (fragment.begin, -fragment.end))

    def read_fragment(self, fragment, offset, end, **_):
        self._check_reachable()
        yield self.files[fragment][offset - fragment.begin : end - fragment.begin]

    def write_fragment(
        self,
        store_url,
        journal,
        begin,
        end,
        codec,
        postfix,
        content,
        sums=None,
        before_landing=lambda *_: None,
    ):
        self._check_reachable()
        if self._weather.uploads_fail:
            raise StoreError("the store takes no files.")
        data = b"".join(content())
        if len(data) != end - begin:
            raise DamagedDataError("the content has the wrong length.")
        sha1 = hashlib.sha1(data).hexdigest()
        assert sums is None or sums.sha1 == sha1
        before_landing(sha1, len(data), None)
        path = fragment_path(journal, postfix, begin, end, sha1, codec)
        fragment = Fragment(journal, begin, end, sha1, codec, store_url, path, len(data))
        if self._scheduler.chance(self._weather.doubt_rate):
            self._scheduler.note("fault: upload lands late", f"{begin}..{end}")
            delay = self._scheduler.random.choice((0, 0.02, 0.2, 1))
            self.last_landing = max(self.last_landing, self._scheduler.now + delay)
            self._scheduler.after(delay, self._land, fragment, data)
            raise StoreError("the store did not answer.", transient=True)
        self._land(fragment, data)
        return fragment

    def get(self, path):
        self._check_reachable()
        if path not in self.notes:
            raise BlobNotFoundError(f"the store has no {path}.")
        yield self.notes[path]

    def list(self, folder, after=""):
        self._check_reachable()
        return [
            Blob(path, 0, 0)
            for path in sorted(self.notes)
            if path.startswith(folder) and path > after
        ]

    def put(self, path, pieces):
        self._check_reachable()
        self.notes[path] = b"".join(pieces)

    def delete(self, path):
        self._check_reachable()
        self.notes.pop(path, None)

    def _land(self, fragment, data):
        self._on_stored(fragment, data)
        self.files[fragment] = data

    def _check_reachable(self):
        if self._scheduler.now < self.down_until:
            raise StoreError("the store cannot be reached.", transient=True)


def _is_in(file, window):
    path = file.path.removeprefix(f"{file.journal}/")
    return window.after < path and (not window.until or path <= window.until)
