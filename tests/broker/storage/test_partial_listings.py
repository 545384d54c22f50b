"""Parts of listings give the answers that the whole one would, in any layout of folders."""

import bisect
import random
import time
from types import SimpleNamespace

import pytest

from newsreel.broker.storage.listing import BrokerListing
from newsreel.model.environment import SYSTEM
from newsreel.model.epoch import EpochRecord
from newsreel.model.fragment import Codec, fragment_path
from newsreel.model.postfix import render_postfix
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.store import fragments
from newsreel.store.base import Blob
from newsreel.store.layout import Layout

TIME = "{{ .Spool.FirstAppendTime.%s }}"
ORDERED = [
    "",
    "constant",
    "date=" + TIME % 'Format "2006-01-02"',
    TIME % 'Format "2006/01/02/15/04"',
    TIME % "Year" + "/" + TIME % 'Format "002"',
    TIME % "Unix",
    '{{ printf "%016x" .Spool.Begin }}',
]
UNORDERED = [
    "hour=" + TIME % 'Format "15"',
    TIME % 'Format "2006/Jan"',
    TIME % 'Format "02-01-2006"',
    TIME % 'Format "2006-01-02/03"',
    TIME % 'Format "2006-01-02/15/4"',
    TIME % 'Format "2006-01"' + "/" + TIME % "Day",
    TIME % "Year" + "/" + TIME % "YearDay",
    "{{ .Spool.End }}",
]


class History:
    """One journal's files, in a store that counts its pages."""

    url = "s3://lake/"

    def __init__(self, template):
        self.spec = JournalSpec("rides", fragment=FragmentSpec(path_postfix_template=template))
        self.blobs, self.ranges, self.head, self.pages = [], [], 0, 0

    def grow(self, size, at, template=None, *, lost=False):
        begin, self.head = self.head, self.head + size
        template = self.spec.fragment.path_postfix_template if template is None else template
        postfix = render_postfix(
            template, journal="rides", begin=begin, end=self.head, first_append_time=at - 30
        )
        path = fragment_path("rides", postfix, begin, self.head, "0" * 40, Codec.NONE)
        if not lost:
            bisect.insort(self.blobs, Blob(path, 1, at), key=lambda blob: blob.path)
            self.ranges.append((begin, self.head))

    def list(self, folder, after):
        self.pages += 1
        for count, blob in enumerate(blob for blob in self.blobs if blob.path > after):
            self.pages += count > 0 and count % 1000 == 0
            yield blob

    def new_listing(self):
        async def in_store(work, stores, function):
            return function()

        self.pages = 0
        context = SimpleNamespace(
            env=SYSTEM,
            in_store=in_store,
            epochs=SimpleNamespace(revision=lambda _: 1),
            stores=lambda _: (self.url,),
            spec=lambda _: self.spec,
            record=lambda _: EpochRecord(number=2, start=self.head),
            is_mounted=lambda _: False,
        )
        return BrokerListing(context, "rides")


@pytest.fixture
def history(monkeypatch, template):
    history = History(template)
    monkeypatch.setattr(fragments, "open_store", lambda _: history)
    return history


def test_which_templates_keep_files_in_order():
    layouts = (Layout("rides", FragmentSpec(path_postfix_template=t)) for t in ORDERED + UNORDERED)
    assert [layout.ordered for layout in layouts] == [True] * 7 + [False] * 8


@pytest.mark.parametrize("template", ORDERED + UNORDERED)
async def test_a_search_finds_what_is_there_whatever_named_it(history, template):
    rng, at, named_by = random.Random(template), time.time() - 200 * 86400, None
    for _ in range(300):
        if rng.random() < 0.02:
            named_by = rng.choice([None, None, *ORDERED, *UNORDERED])
        at += rng.choice([1, 600, 86400, -200])
        history.grow(rng.choice([1, 5000, 1 << 26]), at, named_by, lost=rng.random() < 0.02)
    for _ in range(6):
        listing = history.new_listing()
        for offset in [rng.randrange(history.head) for _ in range(3)]:
            await listing.find([(offset, offset + 1)])
            file = listing.index.find(offset)
            holder = [one for one in history.ranges if one[0] <= offset < one[1]]
            assert holder == ([(file.begin, file.end)] if file else [])
        await listing.find_from(offset, history.head, with_pruned=False)
        listed = [(file.begin, file.end) for file in listing.page(offset, 1000, ())]
        assert listed == [one for one in history.ranges if one[1] > offset]


@pytest.mark.parametrize("template", ORDERED)
@pytest.mark.parametrize(("every", "idle_days"), [(1, 0), (60, 3), (600, 400)])
async def test_the_last_file_is_found_in_a_few_requests(history, every, idle_days):
    last = time.time() - idle_days * 86400
    for number in reversed(range(2500)):
        history.grow(100, last - number * every)
    for head in (history.head, history.head - 100, 100):
        listing = history.new_listing()
        assert await listing.look_beyond(head)
        assert (listing.index.end > head) == (history.head > head)
        assert history.pages <= 16


@pytest.mark.parametrize("template", ORDERED + UNORDERED)
async def test_a_follower_misses_no_file(history, template):
    now = time.time()
    for number in reversed(range(1, 1200)):
        history.grow(100, now - number * 600)
    listing = history.new_listing()
    await listing.follow()
    for _ in range(5):
        history.grow(100, time.time())
        history.pages = 0
        await listing.follow()
        assert listing.index.end == history.head
        assert template in UNORDERED or history.pages == 1
    history.grow(100, time.time(), "elsewhere/altogether")
    for _ in range(20):
        await listing.follow()
    assert listing.index.end == history.head
