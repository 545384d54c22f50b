"""Applications that the tests run, in their own process or as `newsreel consume`."""

import collections
import ctypes
import os
import time
from pathlib import Path

from newsreel.consumer import Application, QueryError, SQLite, query


class Count(Application):
    """Publishes each key's running count."""

    store = SQLite()
    out = "table=counts"

    def open(self, shard):
        shard.db.execute("CREATE TABLE IF NOT EXISTS counts (key PRIMARY KEY, n)")

    def consume(self, shard, messages):
        for message in messages:
            key = message.value["key"]
            [(n,)] = shard.db.execute(
                "INSERT INTO counts VALUES (?, 1) ON CONFLICT DO UPDATE SET n = n + 1 RETURNING n",
                (key,),
            )
            shard.publish(self.out, {"key": key, "n": n}, key=key)
            self.after(shard, message)

    def after(self, shard, message):
        pass

    @query("/counts/{key}", key="key")
    def count(self, shard, key):
        n = shard.db.execute("SELECT n FROM counts WHERE key = ?", (key,)).get
        if n is None:
            raise QueryError(f"{key} was never seen.", 404)
        return n

    @query("/counts")
    def counts(self, shard):
        return dict(shard.db.execute("SELECT key, n FROM counts"))

    @query("/pid")
    def pid(self, shard):
        return os.getpid()


class Served(Count):
    """`Count` for a process. A message can tell it to stall, the first time that it is handled."""

    name = os.environ.get("APP", "Served")
    sources = f"table={name}_in"
    out = f"table={name}_out"
    hot_standbys = int(os.environ.get("STANDBYS", "0"))

    def after(self, shard, message):
        if "needs" in message.value:
            Path(message.value["needs"]).read_bytes()
        if "stall" in message.value and not (mark := Path(message.value["mark"])).exists():
            mark.touch()
            seconds = message.value["seconds"]
            if message.value["stall"] == "gil":
                # It blocks until the test opens the pipe's other end.
                ctypes.PyDLL(None).open(os.fsencode(f"{mark}.pipe"), os.O_RDONLY)
            elif message.value["stall"] == "sleep":
                time.sleep(seconds / 2)
                end = time.monotonic() + seconds / 2
                while time.monotonic() < end:
                    pass


def keys(*names):
    return [{"key": name} for name in names]


def running_counts(names):
    """What `Count` publishes for these keys, in order."""
    seen = collections.Counter()
    return [{"key": name, "n": seen.update([name]) or seen[name]} for name in names]


def in_order(counts):
    """Outputs of several journals, in an order that keeps each key's own."""
    return sorted(counts, key=lambda row: row["key"])
