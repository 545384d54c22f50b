"""Two chained applications, on any store, that stop their own process in the midst of work."""

import datetime
import os
import random
import signal
import threading
from pathlib import Path

from newsreel import consumer
from newsreel.consumer.recovery import sweep
from newsreel.consumer.state import rocksdb

PARTITIONS = 4
GROUPS = 1009
# Each key has a timer for its state's seconds after this, which must commit together with that.
_FAR = 10**10


def add_event(state, event):
    """A user's next state, and the output. Both depend on the order of all that came before."""
    state = (state * 31 + event["amount"]) % 1_000_000_007
    return state, {"id": event["id"], "key": f"group-{state % GROUPS}", "amount": state}


class InSQLite:
    def make(self):
        return consumer.SQLite()

    def open(self, db, table):
        db.execute(f"CREATE TABLE IF NOT EXISTS {table} (shard, key PRIMARY KEY, state)")

    def load(self, db, table, shard, keys):
        query = f"SELECT key, state FROM {table} WHERE key = ?"
        return dict(db.executemany(query, [(key,) for key in keys]))

    def save(self, db, table, shard, states):
        rows = [(shard, key, state) for key, state in states.items()]
        db.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", rows)

    def dump(self, db, table, shard):
        return dict(db.execute(f"SELECT key, state FROM {table}"))


class InPostgres:
    def make(self):
        return consumer.Postgres(os.environ["FAULTS_DSN"])

    def open(self, db, table):
        db.execute(
            f"CREATE TABLE IF NOT EXISTS {table} (shard text, key text PRIMARY KEY, state bigint)"
        )

    def load(self, db, table, shard, keys):
        query = f"SELECT key, state FROM {table} WHERE key = ANY(%s)"
        return dict(db.execute(query, [list(keys)]).fetchall())

    def save(self, db, table, shard, states):
        db.execute(
            f"INSERT INTO {table} SELECT %s, * FROM unnest(%s::text[], %s::bigint[]) "
            "ON CONFLICT (key) DO UPDATE SET state = excluded.state",
            [shard, list(states), list(states.values())],
        )

    def dump(self, db, table, shard):
        query = f"SELECT key, state FROM {table} WHERE shard = %s"
        return dict(db.execute(query, [shard]).fetchall())


class InMapping:
    def __init__(self, make):
        self.make = make

    def open(self, db, table):
        pass

    def load(self, db, table, shard, keys):
        return {key: db.get(key, 0) for key in keys}

    def save(self, db, table, shard, states):
        for key, state in states.items():
            db[key] = state

    def dump(self, db, table, shard):
        return dict(db.items())


STORES = {
    "SQLite": InSQLite(),
    "RocksDB": InMapping(consumer.RocksDB),
    "JSONFile": InMapping(consumer.JSONFile),
    "Postgres": InPostgres(),
}
_KEPT = STORES[os.environ.get("FAULTS_STORE", "JSONFile")]
# The state is small, so by default few faults would meet a log that is swept and pruned.
if "FAULTS_SLACK_BYTES" in os.environ:
    sweep.SLACK_BYTES = rocksdb.MIN_WAL_BYTES = int(os.environ["FAULTS_SLACK_BYTES"])


def order_file(folder, pid, moment):
    return Path(folder, f"stop-{pid}-{moment}")


def _is_ordered(moment):
    try:
        order_file(os.environ["FAULTS_FOLDER"], os.getpid(), moment).unlink()
    except FileNotFoundError:
        return False
    return True


def _stop():
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)


class _Stage(consumer.Application):
    store = _KEPT.make()
    hot_standbys = 1
    max_txn_duration = 0.2
    writes = ""

    def open(self, shard):
        _KEPT.open(shard.db, self.writes)
        self.has_consumed = False

    def consume(self, shard, messages):
        events = [message.value for message in messages]
        states = _KEPT.load(shard.db, self.writes, shard.id, {event["key"] for event in events})
        for event in events:
            states[event["key"]], result = add_event(states.get(event["key"], 0), event)
            shard.publish(f"table={self.writes}", result, key=result["key"])
        _KEPT.save(shard.db, self.writes, shard.id, states)
        for key, state in states.items():
            shard.set_timer(key, datetime.datetime.fromtimestamp(_FAR + state, datetime.UTC))
        self.has_consumed = True
        with open(Path(os.environ["FAULTS_FOLDER"], f"consumed-{self.writes}"), "a") as tally:
            print(len(events), file=tally)
        if _is_ordered("consuming"):
            _stop()

    def end_transaction(self, shard):
        has_consumed, self.has_consumed = self.has_consumed, False
        if has_consumed and _is_ordered("committing"):
            # Somewhere among the output's appends, the store's commit and the ACKs.
            threading.Timer(random.uniform(0, 0.01), _stop).start()

    @consumer.query("/state")
    def state(self, shard):
        states = _KEPT.dump(shard.db, self.writes, shard.id)
        timers = {key: at - _FAR for key, at in shard.timers.items()}
        return states if timers == states else {f"the timers of {shard.id} are wrong": 1}


class First(_Stage):
    sources = "table=events"
    writes = "middle"


class Second(_Stage):
    sources = "table=middle"
    writes = "results"
