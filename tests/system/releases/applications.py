"""A consumer for each store. Each sums the ids of each city's trips, and publishes every sum."""

from newsreel import consumer
from tests.system.releases.contents import TIMER

# Each trip rewrites this much state, so that recovery logs are swept and pruned.
_BALLAST_BYTES = 400_000


class _Totals(consumer.Application):
    sources = "table=trips"

    def consume(self, shard, messages):
        for message in messages:
            id, city = message.value["id"], message.value["city"]
            total = self.load(shard.db).get(city, 0) + id
            self.save(shard.db, city, total, chr(ord("a") + id % 26) * _BALLAST_BYTES)
            shard.publish(f"table={self.name}", {"id": id, "total": total})
            if id == 1:
                shard.set_timer("far off", TIMER)

    @consumer.query("/state")
    def state(self, shard):
        return {"totals": self.load(shard.db), "timers": list(shard.timers)}


class _InMapping(_Totals):
    def load(self, db):
        return {key: value for key, value in db.items() if key != "ballast"}

    def save(self, db, city, total, ballast):
        db[city], db["ballast"] = total, ballast


class InJSONFile(_InMapping):
    name = "in_json"
    store = consumer.JSONFile()


class InRocksDB(_InMapping):
    name = "in_rocksdb"
    store = consumer.RocksDB()


class InSQLite(_Totals):
    name = "in_sqlite"
    store = consumer.SQLite()

    def open(self, shard):
        shard.db.execute("CREATE TABLE IF NOT EXISTS totals (city PRIMARY KEY, total)")
        shard.db.execute("CREATE TABLE IF NOT EXISTS ballast (id INTEGER PRIMARY KEY, text)")

    def load(self, db):
        return dict(db.execute("SELECT * FROM totals"))

    def save(self, db, city, total, ballast):
        db.execute("REPLACE INTO totals VALUES (?, ?)", (city, total))
        db.execute("REPLACE INTO ballast VALUES (1, ?)", (ballast,))


def in_postgres(dsn):
    class InPostgres(_Totals):
        name = "in_postgres"
        store = consumer.Postgres(dsn)

        def open(self, shard):
            shard.db.execute("CREATE TABLE IF NOT EXISTS totals (city text PRIMARY KEY, total int)")

        def load(self, db):
            return dict(db.execute("SELECT * FROM totals").fetchall())

        def save(self, db, city, total, ballast):
            db.execute("DELETE FROM totals WHERE city = %s", [city])
            db.execute("INSERT INTO totals VALUES (%s, %s)", [city, total])

    return InPostgres


EMBEDDED = (InJSONFile, InRocksDB, InSQLite)
