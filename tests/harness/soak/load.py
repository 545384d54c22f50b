"""The workload. It remembers only a count and a sum for each key, so its memory is judged too."""

import collections
import contextlib
import datetime
import itertools
import json
import random
import threading
import time
import traceback
import urllib.request

from newsreel import JournalSpec
from newsreel.broker.replication.core.append_state import MAX_WRITERS
from newsreel.consumer import QueryError
from newsreel.ingest import ingest
from tests.harness.soak.servers import BRIEF, PARTITIONS

SCRATCH = "scratch/"
_KEYS = 400
_CROWD = 10
_ROLLED_BACK = -1
_ROWS_PER_FILE = 200
_EVENTS = "table=events"
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Tally(dict):
    """For each key, how many events it had and the sum of their ids."""

    def add(self, key, total, events=1):
        before = self.get(key, (0, 0))
        self[key] = (before[0] + events, before[1] + total)


class _UndoError(Exception):
    pass


class Load:
    def __init__(self, site):
        self.published, self.tailed, self.computed = Tally(), Tally(), Tally()
        self.rounds = collections.Counter()
        self.failures = []
        self._site = site
        self._client = site.client
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._pacing, self._following = [], []
        self._stop_pacing, self._stop_following = threading.Event(), threading.Event()

    def __enter__(self):
        self._plain = self._client.publisher(_EVENTS)
        self._transactional = self._client.publisher(_EVENTS)
        self._following.append(self._spawn(self._follow, _EVENTS, self._note_event))
        if self._site.pipeline:
            self._following.append(self._spawn(self._follow, "table=totals", self._note_total))
        for job, seconds in [
            (self._publish, 0.25),
            (self._transact, 1),
            # Often enough that consumers meet their limit of remembered producers.
            (self._visit, 0.5),
            (self._crowd, 1),
            (self._peek, 2),
            (self._use_http, 2),
            (self._scrape, 5),
            (self._query, 5),
            (self._make_and_delete, 5),
            (self._read_history, 15),
            (self._ingest, 20),
        ]:
            self._pacing.append(self._spawn(self._repeat, job, seconds))
        return self

    def __exit__(self, *_):
        self._stop_pacing.set()
        self._stop_following.set()
        for thread in self._following:
            thread.join()

    def stop_writing(self):
        self._stop_pacing.set()
        for thread in self._pacing:
            thread.join()
        self._plain.close()
        self._transactional.close()

    def _spawn(self, work, *arguments):
        def run():
            try:
                work(*arguments)
            except Exception:
                self.failures.append(traceback.format_exc())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _repeat(self, job, seconds):
        for number in itertools.count():
            due = time.monotonic() + seconds
            job(number)
            self.rounds[job.__name__.strip("_")] += 1
            if self._stop_pacing.wait(due - time.monotonic()):
                return

    def _follow(self, selector, note):
        with self._client.subscribe(selector) as subscription:
            while not self._stop_following.is_set():
                for message in subscription.poll(0.5):
                    note(message.value)

    def _note_event(self, event):
        self.tailed.add(event["key"], event["id"])

    def _note_total(self, row):
        self.computed[row["key"]] = (row["events"], row["total"])

    def _event(self, *, counts=True):
        key = f"key-{random.randrange(_KEYS)}"
        with self._lock:
            id = next(self._ids) if counts else _ROLLED_BACK
            if counts:
                self.published.add(key, id)
        return {"id": id, "key": key, "text": random.randbytes(100).hex()}

    def _send(self, publisher, events, *, counts=True):
        for _ in range(events):
            event = self._event(counts=counts)
            publisher.publish(event, key=event["key"])

    def _publish(self, number):
        self._send(self._plain, 20)

    def _transact(self, number):
        commits = number % 5 != 4
        with contextlib.suppress(_UndoError), self._transactional.transaction():
            self._send(self._transactional, 10, counts=commits)
            if not commits:
                raise _UndoError

    def _visit(self, number):
        """A publisher that is used once, and every other time a client too."""
        with (
            self._site.connect() if number % 2 else contextlib.nullcontext(self._client) as client,
            client.publisher(_EVENTS) as publisher,
            publisher.transaction(),
        ):
            self._send(publisher, 5)

    def _crowd(self, number):
        """Fills the journals' memory of writers early. Visitors alone would take over an hour."""
        for _ in range(_CROWD if number * _CROWD < MAX_WRITERS else 0):
            with self._site.connect() as client:
                for part in range(PARTITIONS):
                    client.append(_partition(part), b"\n")

    def _peek(self, number):
        """Readers that leave while they wait at the head."""
        with self._client.subscribe(_EVENTS, start="head") as subscription:
            subscription.poll(0.5)
        with self._http(number, f"/{_partition(number)}?offset=-1&block=true") as response:
            # The other writers may have stopped by now.
            self._client.append(_partition(number), b"\n")
            response.read(1)

    def _http(self, number, path, **options):
        brokers = self._site.cluster.brokers
        url = brokers[number % len(brokers)].url + path
        return _HTTP.open(urllib.request.Request(url, **options), timeout=120)

    def _use_http(self, number):
        line = json.dumps(self._event()).encode() + b"\n"
        path = f"/{_partition(number)}"
        with self._http(number, path, method="PUT", data=line) as response:
            begin = response.headers["X-Commit-Begin"]
        with self._http(number + 1, f"{path}?offset={begin}") as response:
            assert response.read().startswith(line), "HTTP read other bytes than it appended"

    def _scrape(self, number):
        for server in self._site.servers().values():
            with _HTTP.open(f"{server.url}/debug/metrics", timeout=120) as response:
                assert b"newsreel_build_info" in response.read()

    def _query(self, number):
        for processes in self._site.consumers.values():
            # A shard may be starting or moving. The answers at the end are the ones that count.
            with contextlib.suppress(QueryError):
                processes[number % len(processes)].query("/tally", shard="*")

    def _make_and_delete(self, number):
        name, data = f"{SCRATCH}{number:06}", random.randbytes(1000)
        self._client.apply(JournalSpec(name, fragment=BRIEF))
        end = self._client.append(name, data).end
        self._client.flush(name)
        assert b"".join(chunk.data for chunk in self._client.read(name)) == data
        self._client.prune(name, end=end)
        self._client.delete(name)

    def _read_history(self, number):
        since = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=60)
        with (
            self._site.connect() as client,
            client.subscribe(_EVENTS, start=since, follow=False) as subscription,
        ):
            ids = [message.value["id"] for message in subscription]
        assert _ROLLED_BACK not in ids, "history has an event that was rolled back"
        assert len(set(ids)) == len(ids), "history has an event twice"

    def _ingest(self, number):
        file = self._site.folder / f"rows-{number}.csv"
        rows = (f"{number},{row},name-{row}\n" for row in range(_ROWS_PER_FILE))
        file.write_text("file,row,name\n" + "".join(rows))
        added = [ingest(self._client, [str(file)], "rows").added for _ in range(2)]
        assert added == [_ROWS_PER_FILE, 0], f"two ingests of one file added {added} rows"
        file.unlink()
        if number == 0:
            self._site.keep_briefly("table=rows")


def _partition(number):
    return f"events/part={number % PARTITIONS:03}"
