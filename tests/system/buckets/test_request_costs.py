"""What brokers and followers ask of a bucket, however long a journal's history is."""

import asyncio
import contextlib
import hashlib
import time
import types

import pytest

import newsreel
from newsreel import Codec, FragmentSpec, HeadUnknownError, JournalSpec
from newsreel.client import bucket as bucket_module
from newsreel.client.journals import JournalClient
from newsreel.model.fragment import fragment_path
from newsreel.model.postfix import render_postfix
from newsreel.store import notes
from newsreel.testing import BrokerProcess, Cluster, wait_until
from tests.support.counting_s3 import ENVIRONMENT, CountingS3
from tests.system.buckets.history import read

# One every ten minutes. To list them all takes six requests.
FILES = 5500
ROW = b"0123456789" * 100
HEAD = FILES * len(ROW)
TEMPLATES = {
    "flat": "",
    "dated": 'date={{ .Spool.FirstAppendTime.Format "2006-01-02/15" }}',
    "unordered": "{{ .Spool.FirstAppendTime.Month }}/{{ .Spool.FirstAppendTime.Day }}",
}


@pytest.fixture
def lake(monkeypatch):
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    with CountingS3() as lake:
        yield lake


@pytest.fixture
def broker(lake, tmp_path):
    with BrokerProcess(tmp_path / "data", args=["--store", lake.url], env=ENVIRONMENT) as broker:
        yield broker
        lake.paging.set()
        assert "Traceback" not in broker.output()


def spec_of(name, **options):
    template = TEMPLATES[name.partition("-")[0]]
    return JournalSpec(name, fragment=FragmentSpec(path_postfix_template=template, **options))


def store_file(lake, name, begin, stored_at):
    end, template = begin + len(ROW), spec_of(name).fragment.path_postfix_template
    postfix = render_postfix(
        template, journal=name, begin=begin, end=end, first_append_time=stored_at - 600
    )
    path = fragment_path(name, postfix, begin, end, hashlib.sha1(ROW).hexdigest(), Codec.NONE)
    lake.put(path, ROW, stored_at)


def give_history(lake, url, names, files=None, **options):
    """Journals at rest, whose files were stored over the last weeks, and have no indexes."""
    files = files or FILES
    with newsreel.connect(url) as client:
        for name in names:
            client.apply(spec_of(name, **options))
            client.append(name, ROW * files)
            client.flush(name)
            client.suspend(name, force=True)
    for name in names:
        wait_until(lambda name=name: is_noted_at(lake, name, files * len(ROW)), what="its note")
        lake.delete(*lake.keys(f"{name}/"), *lake.keys(f".newsreel/index/{name}/"))
        now = time.time()
        for number in range(files):
            store_file(lake, name, number * len(ROW), now - 600 * (files - number))


def is_noted_at(lake, name, head):
    note = notes.read_journal_note(lake.url, name)
    return note is not None and note.start == head and note.stored


def restart(lake, broker):
    """So that it knows no file."""
    assert broker.terminate() == 0
    lake.forget_requests()
    broker.start()


async def test_openings_do_not_wait_for_listings(lake, broker):
    names = [f"{layout}-{number}" for layout in TEMPLATES for number in range(4)]
    give_history(lake, broker.url, names, files=1200)
    restart(lake, broker)
    lake.paging.clear()
    async with JournalClient(broker.url) as client:
        listings = asyncio.gather(*map(client.fragments, names))
        await asyncio.to_thread(wait_until, lambda: len(lake.waiting_pages) >= 8)
        await client.apply(JournalSpec("fresh"))
        commits = await asyncio.gather(*(client.append(name, b"x") for name in [*names, "fresh"]))
        assert [commit.begin for commit in commits] == [1200 * len(ROW)] * len(names) + [0]
        assert not listings.done()
        lake.paging.set()
        assert {sum(file.stored for file in files) for files in await listings} == {1200}


def test_requests_do_not_grow_with_the_history(lake, broker):
    give_history(lake, broker.url, TEMPLATES)
    restart(lake, broker)
    with newsreel.connect(broker.url) as client:
        for name in TEMPLATES:
            assert read(client, name, HEAD - 1500) == (ROW * 2)[500:]
            assert [file.end for file in client.fragments(name, HEAD - 1)] == [HEAD]
            assert lake.count(f"{name}/")["LIST"] <= (2 if name == "unordered" else 1), name
    restart(lake, broker)
    with newsreel.connect(broker.url) as client:
        for name in TEMPLATES:
            assert client.append(name, b"x").begin == HEAD
            assert lake.count(f"{name}/")["LIST"] <= (3 if name == "unordered" else 1), name
        assert lake.count(".newsreel/heads/")["PUT"] == len(TEMPLATES)
        for name in TEMPLATES:
            assert len(client.fragments(name)) == FILES + 1
        lake.forget_requests()
        for name in TEMPLATES:
            client.suspend(name, force=True)
            client.flush(name)
            assert len(client.fragments(name)) == FILES + 1
            assert lake.count(f"{name}/") == {"PUT": 1}, name


@pytest.mark.parametrize("claims", ["kept", "archived", "expired"])
def test_an_opening_catches_a_keyspace_that_was_put_back(lake, broker, claims):
    give_history(lake, broker.url, TEMPLATES, files=1200)
    restart(lake, broker)
    for name in TEMPLATES:
        # What an opening and an upload that the keyspace has forgotten leave behind.
        note = notes.read_journal_note(lake.url, name)
        notes.write_head_claim(lake.url, notes.HeadClaim(name, note.start, note.number))
        store_file(lake, name, note.start, time.time())
    apply_lifecycle(lake, claims, ".newsreel/heads/")
    with newsreel.connect(broker.url) as client:
        for name in TEMPLATES:
            with pytest.raises(HeadUnknownError, match="etcd put back"):
                client.append(name, b"x")


def test_a_later_claim_stops_an_opening_though_no_file_shows_it(lake, broker):
    give_history(lake, broker.url, ["flat"], files=1)
    note = notes.read_journal_note(lake.url, "flat")
    notes.write_head_claim(lake.url, notes.HeadClaim("flat", note.start, note.number + 2))
    with newsreel.connect(broker.url) as client:
        with pytest.raises(HeadUnknownError, match="etcd put back"):
            client.append("flat", b"x")
        assert client.reset_head("flat") == client.append("flat", b"x").begin > note.start


def test_retention_lists_the_oldest_files_and_then_rests(lake, broker):
    give_history(lake, broker.url, TEMPLATES)
    with newsreel.connect(broker.url) as client:
        # The first round also looks for where the counting of these files must begin.
        for gone in (2, 12):
            lake.forget_requests()
            options = {"retention": 600 * (FILES - gone) + 300, "refresh_interval": 1}
            client.apply(*(spec_of(name, **options) for name in TEMPLATES))
            for name in TEMPLATES:
                left = FILES - gone
                wait_until(lambda n=name, left=left: len(lake.keys(f"{n}/")) == left, what=name)
                assert client.journal(name).first == gone * len(ROW)
        # Each of these is pruned in a round of its own.
        client.apply(JournalSpec("witness", fragment=FragmentSpec(retention=1)))
        for _ in range(2):
            client.append("witness", b"x")
            client.flush("witness")
            wait_until(lambda: not lake.keys("witness/"), what="retention")
    for counts in (lake.count("flat/"), lake.count("dated/")):
        assert (counts["LIST"], counts["DELETE"]) == (1, 10)
        assert counts["GET"] < 20
    assert lake.count("unordered/")["LIST"] <= FILES // 1000 + 1


@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_follower_of_a_bucket_polls_ever_less(lake, broker, monkeypatch, name):
    give_history(lake, broker.url, [name])
    # Its own requests would be counted too.
    assert broker.terminate() == 0
    clock, pauses = [0.0], asyncio.Queue()

    async def sleep(seconds):
        await pauses.put(woken := asyncio.Event())
        await woken.wait()
        clock[0] += seconds

    async def let_pass(seconds):
        lake.forget_requests()
        until = clock[0] + seconds
        while clock[0] < until:
            (await pauses.get()).set()
            await asyncio.sleep(0)
        pauses.put_nowait(await pauses.get())

    monkeypatch.setattr(
        bucket_module, "time", types.SimpleNamespace(monotonic=lambda: clock[0], time=time.time)
    )
    monkeypatch.setattr(
        bucket_module, "asyncio", types.SimpleNamespace(sleep=sleep, to_thread=asyncio.to_thread)
    )
    async with (
        JournalClient(lake.url) as bucket,
        JournalClient(broker.url) as client,
        contextlib.aclosing(bucket.read(name, HEAD, follow=True)) as chunks,
    ):
        following = asyncio.ensure_future(anext(chunks))
        await let_pass(900)
        await let_pass(3600)
        assert lake.count() == {"GET": 24}

        await asyncio.to_thread(broker.start)
        await client.append(name, b"news")
        await client.flush(name)
        (await pauses.get()).set()
        assert await following == newsreel.Chunk(HEAD, b"news")

        following = asyncio.ensure_future(anext(chunks))
        await let_pass(600)
        assert lake.count(f"{name}/")["LIST"] <= (36 if name == "unordered" else 18)
        following.cancel()
        await asyncio.wait([following])


def test_a_mount_asks_only_for_new_files(lake, broker, tmp_path):
    give_history(lake, broker.url, ["dated"], refresh_interval=1)
    with (
        BrokerProcess(tmp_path / "far", env=ENVIRONMENT) as far,
        newsreel.connect(far.url) as mounted,
        newsreel.connect(broker.url) as client,
    ):
        mounted.restore(lake.url, read_only=True)
        client.append("dated", b"news")
        assert mounted.head("dated").offset == HEAD
        lake.paging.clear()
        with contextlib.closing(mounted.read("dated", HEAD, follow=True)) as chunks:
            client.flush("dated")
            assert next(chunks).data == b"news"
        assert lake.waiting_pages == []


def test_a_failover_costs_each_journal_a_few_requests(lake, tmp_path):
    names = [f"{layout}-{number}" for layout in TEMPLATES for number in range(2)]
    args = ["--store", lake.url]
    with Cluster(tmp_path, args=args, env=ENVIRONMENT) as cluster:
        give_history(lake, cluster.url, names, files=2200)
        with newsreel.connect(cluster.url) as client:
            for name in names:
                client.append(name, b"tail")
        lake.forget_requests()
        lake.paging.clear()
        cluster.brokers[-1].kill()
        with newsreel.connect(cluster.brokers[0].url) as client:
            for name in names:
                client.append(name, b"more")
                client.flush(name)
                assert read(client, name, 2200 * len(ROW)) == b"tailmore"
        assert lake.waiting_pages == []
        assert max(lake.count(f"{name}/")["LIST"] for name in names) <= 4
        assert lake.count(".newsreel/journals/")["PUT"] == 0


def apply_lifecycle(lake, outcome, *folders):
    keys = [key for folder in folders for key in lake.keys(folder)]
    if outcome == "archived":
        lake.archived.update(keys)
    elif outcome == "expired":
        lake.delete(*keys)
    return keys


@pytest.mark.parametrize(("outcome", "how"), [("archived", "archived"), ("expired", "gone")])
def test_notes_that_a_lifecycle_rule_took_are_written_again(lake, broker, tmp_path, outcome, how):
    give_history(lake, broker.url, ["flat-idle", "flat-woken", "flat-deleted"], files=1)
    with newsreel.connect(broker.url) as client:
        client.apply(JournalSpec("unwritten"))
        client.delete("flat-deleted")
        wait_until(lambda: not notes.read_journal_note(lake.url, "flat-deleted"))
        wait_until(lambda: notes.read_journal_note(lake.url, "unwritten"))
        assert not any(client.store_health().values())
        taken = apply_lifecycle(lake, outcome, ".newsreel/heads/", ".newsreel/journals/")
        assert client.append("flat-woken", b"more").begin == len(ROW)

        problem = wait_until(lambda: "".join(client.store_health().values()), what="bad health")
        assert f"is {how}" in problem
        assert "lifecycle" in problem
        wait_until(lambda: set(taken) <= lake.objects.keys() - lake.archived, what="new notes")
        assert not any(client.store_health().values())
    broker.kill()
    with (
        BrokerProcess(tmp_path / "new", env=ENVIRONMENT) as new,
        newsreel.connect(new.url) as client,
    ):
        assert {one.name: one.outcome for one in client.restore(lake.url)} == {
            "flat-idle": "restored",
            "flat-woken": "reset",
            "unwritten": "restored",
        }
        assert client.append("flat-idle", b"x").begin == len(ROW)
