"""A plain model of a table, and random changes that are made to both it and a real one."""

import collections
import contextlib
import itertools
import json
import random
import threading
import urllib.error
import urllib.request

import pyarrow as pa
import pytest

import newsreel
from newsreel.formats.keys.mapping import partition_of

KEYS = 12
NAMES = ("a", "b", "c", "d")
LARGE = 2**53 + 1
_WIDER = {"int": ("bigint", "decimal(24,2)"), "bigint": ("double", "decimal(24,2)")}
# These store a widened number in other bytes, so they allow only the first step.
_BINARY = ("avro", "protobuf")


class Model:
    """Rows hold their values by field id. `views` has the names of those ids after each change."""

    def __init__(self):
        self.types = {}
        self.views = [{}]
        self.rows = {}
        # The view that each row was written under.
        self.since = {}
        self._ids = itertools.count(1)

    @property
    def columns(self):
        return self.views[-1]

    @property
    def schema(self):
        own = {name: self.types[field] for name, field in self.columns.items()}
        return {"key": "int", "seq": "bigint", **own}

    def alter(self, add=None, widen=None, rename=None, drop=()):
        self.types |= {self.columns[name]: kind for name, kind in (widen or {}).items()}
        kept = ((name, field) for name, field in self.columns.items() if name not in drop)
        view = {(rename or {}).get(name, name): field for name, field in kept}
        for name, kind in (add or {}).items():
            view[name] = next(self._ids)
            self.types[view[name]] = kind
        self.views.append(view)

    def write(self, row):
        fields = {self.columns[name]: row[name] for name in row.keys() & self.columns.keys()}
        self.rows[row["seq"]] = (row["key"], fields)
        self.since[row["seq"]] = len(self.views) - 1

    def row(self, seq, view=-1):
        key, fields = self.rows[seq]
        named = {name: fields[field] for name, field in self.views[view].items() if field in fields}
        return {"key": key, "seq": seq, **named}

    def check(self, rows, *, live=False):
        """Each row once, and each key's in order. A live reader may see any view since a row's."""
        rows = [{name: value for name, value in row.items() if value is not None} for row in rows]
        assert sorted(row["seq"] for row in rows) == sorted(self.rows)
        by_key = collections.defaultdict(list)
        for row in rows:
            by_key[row["key"]].append(seq := row["seq"])
            views = range(self.since[seq], len(self.views)) if live else [-1]
            assert row in [self.row(seq, view) for view in views]
        assert all(seqs == sorted(seqs) for seqs in by_key.values()), by_key


class Scenario:
    """One table, with a writer and two readers that live through all that happens to it."""

    def __init__(self, client, name, framing, seed):
        self.client, self.name, self.framing = client, name, framing
        self.selector = f"table={name}"
        self.model = Model()
        self.log = []
        self._random = random.Random(seed)
        self._seqs = itertools.count()
        # Even what the model holds of a row that was rolled back can stop a widening.
        self._large = set()
        self._resumed, self._position = [], "beginning"

    def run(self, steps):
        model, client = self.model, self.client
        client.create_table(
            self.name, schema=model.schema, key="key", partitions=2, framing=self.framing
        )
        actions = [self._publish, self._transact, self._batch, self._resume] * 2
        actions += [self._add, self._widen, self._rename, self._drop, self._grow]
        actions += [self._put] * (self.framing == "jsonl")
        with (
            client.subscribe(self.selector) as live,
            client.publisher(self.selector) as self._publisher,
        ):
            seen = []
            with self._steady_writer():
                for action in [self._add, *self._random.choices(actions, k=steps)]:
                    self.log.append(action.__name__)
                    action()
                    # Not at every step, so that it is often behind a change.
                    if self._random.random() < 0.2:
                        seen += [message.value for message in live.poll(0.001)]
            while len(seen) < len(model.rows) and (batch := live.poll(60)):
                seen += [message.value for message in batch]
        model.check(seen, live=True)
        self._resume()
        model.check(self._resumed, live=True)
        self.check_stored(client)

    def check_stored(self, client):
        assert client.table(self.name).schema == self.model.schema
        self.model.check(one.value for one in client.subscribe(self.selector, follow=False))
        batches = client.subscribe(self.selector, follow=False).arrow()
        self.model.check(row for batch in batches for row in batch.to_pylist())

    @contextlib.contextmanager
    def _steady_writer(self):
        """It has keys of its own, and appends of its are under way at most changes."""
        rows, stop, errors = [], threading.Event(), []

        def write():
            try:
                with self.client.publisher(self.selector) as publisher:
                    while not stop.wait(0.002):
                        rows.append({"key": KEYS + len(rows) % KEYS, "seq": next(self._seqs)})
                        publisher.publish(rows[-1])
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=write)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        assert not errors
        for row in rows:
            self.model.write(row)

    def _rows(self):
        return [self._row() for _ in range(self._random.randint(1, 6))]

    def _row(self):
        row = {"key": self._random.randrange(KEYS), "seq": next(self._seqs)}
        for name, field in self.model.columns.items():
            kind, number = self.model.types[field], self._random.randrange(1000)
            if kind == "bigint" and number < 30:
                number = LARGE
                self._large.add(field)
            if self._random.random() < 0.8:
                row[name] = f"text {number}" if kind == "string" else number
        return row

    def _wrote(self, rows):
        self._publisher.flush()
        for row in rows:
            self.model.write(row)

    def _publish(self):
        for row in (rows := self._rows()):
            self._publisher.publish(row)
        self._wrote(rows)

    def _batch(self):
        rows = self._rows()
        columns = {name: [row.get(name) for row in rows] for name in self.model.schema}
        self._publisher.publish_batch(pa.table(columns))
        self._wrote(rows)

    def _transact(self):
        rows, commit = self._rows(), self._random.random() < 0.7
        with contextlib.suppress(InterruptedError), self._publisher.transaction():
            for row in rows:
                self._publisher.publish(row)
            if not commit:
                raise InterruptedError
        self._wrote(rows if commit else [])

    def _put(self):
        row, names = self._row(), [one.name for one in self.client.journals(self.selector)]
        right = partition_of(row["key"], names)
        for journal, body in [(names[right - 1], row), (names[right], row | {"seq": "text"})]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                self._request(journal, body)
            with refusal.value:
                assert 400 <= refusal.value.code < 500
        self._request(names[right], row)
        self._wrote([row])

    def _request(self, journal, row):
        url = f"{self.client.url.split(',')[0]}/{journal}"
        request = urllib.request.Request(url, json.dumps(row).encode(), method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def _resume(self):
        with self.client.subscribe(self.selector, follow=False, start=self._position) as messages:
            self._resumed += [message.value for message in messages]
            self._position = messages.position()

    def _alter(self, **change):
        self.log[-1] += f" {change}"
        self.client.alter_table(self.name, **change)
        self.model.alter(**change)

    def _choose(self, *, taken):
        names = [name for name in NAMES if (name in self.model.columns) == taken]
        return self._random.choice(names) if names else None

    def _add(self):
        if name := self._choose(taken=False):
            self._alter(add={name: self._random.choice(["int", "bigint", "string"])})

    def _widen(self):
        field = self.model.columns.get(name := self._choose(taken=True))
        if not (wider := _WIDER.get(self.model.types.get(field))):
            return
        kind = self._random.choice(wider)
        rounds = kind == "double" and field in self._large
        if rounds or (self.framing in _BINARY and kind != "bigint"):
            with pytest.raises(newsreel.InvalidInputError):
                self.client.alter_table(self.name, widen={name: kind})
        else:
            self._alter(widen={name: kind})

    def _rename(self):
        old, new = self._choose(taken=True), self._random.choice(NAMES)
        if old and old != new:
            # If the name is taken, the two columns swap.
            self._alter(rename={old: new} | ({new: old} if new in self.model.columns else {}))

    def _drop(self):
        if name := self._choose(taken=True):
            self._alter(drop=[name])

    def _grow(self):
        count = len(self.client.journals(self.selector)) + self._random.randint(1, 2)
        self.client.alter_table(self.name, partitions=count)
