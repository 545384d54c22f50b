"""An application that counts keys in any store, the manual's own among them."""

import re
from pathlib import Path

import pytest
import rocksdict

from newsreel.consumer import Application, JSONFile, Postgres, RocksDB, SQLite, query

PAGE = Path(__file__).parents[2] / "docs/reference/consumer-stores.md"
[CODE] = re.findall(r"```python\n([^`]*\(ShardStore\)[^`]*)```", PAGE.read_text())
DOCUMENTED = {}
exec(CODE, DOCUMENTED)

KINDS = ["SQLite", "RocksDB", "JSONFile", "Postgres", "own"]


def make_store(kind, request):
    if kind == "Postgres":
        return Postgres(request.getfixturevalue("postgres").new_database())
    if kind == "own":
        return DOCUMENTED["SharedDict"](request.getfixturevalue("tmp_path") / "shared.db")
    if kind == "raw RocksDB":
        return RocksDB(options=raw_options)
    return {"SQLite": SQLite, "RocksDB": RocksDB, "JSONFile": JSONFile}[kind]()


def raw_options():
    options = rocksdict.Options(raw_mode=True)
    options.set_prefix_extractor(rocksdict.SliceTransform.create_fixed_prefix(6))
    options.set_memtable_prefix_bloom_ratio(0.1)
    return options


@pytest.fixture(params=KINDS)
def store(request):
    return make_store(request.param, request)


class Tally(Application):
    """Publishes each message's `id` with how many it has counted, and sets a timer for it."""

    @property
    def is_sql(self):
        return isinstance(self.store, SQLite | Postgres)

    def open(self, shard):
        if self.is_sql:
            shard.db.execute("CREATE TABLE IF NOT EXISTS seen (id integer)")

    def consume(self, shard, messages):
        for message in messages:
            id = int(message.value["id"])
            if self.is_sql:
                shard.db.execute(f"INSERT INTO seen VALUES ({id})")
            else:
                shard.db["n"] = shard.db.get("n", 0) + 1
            for n in range(message.value.get("timers", 0)):
                shard.set_timer(f"{id}/{n}", "1h")
            shard.publish(self.out, {"id": id, "n": self.count(shard)})

    def on_reset(self, shard):
        assert not isinstance(self.store, SQLite | RocksDB | JSONFile)
        if self.is_sql:
            shard.db.execute("DELETE FROM seen")
        else:
            shard.db.clear()

    def count(self, shard):
        if self.is_sql:
            return shard.db.execute("SELECT count(*) FROM seen").fetchone()[0]
        return shard.db.get("n", 0)

    @query("/state")
    def state(self, shard):
        return {"n": self.count(shard), "timers": len(shard.timers)}
