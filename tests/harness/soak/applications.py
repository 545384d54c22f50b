"""Two chained consumers. Each keeps a count and a sum for every key, of which there are few."""

import json

from newsreel import consumer


class _Tally(consumer.Application):
    hot_standbys = 1
    min_txn_duration = 0.5


class InSQLite(_Tally):
    sources = "table=events"
    store = consumer.SQLite()

    def open(self, shard):
        shard.db.execute("CREATE TABLE IF NOT EXISTS tally (key PRIMARY KEY, events, total)")

    def consume(self, shard, messages):
        for message in messages:
            event = message.value
            shard.db.execute(
                "INSERT INTO tally VALUES (:key, 1, :id) "
                "ON CONFLICT DO UPDATE SET events = events + 1, total = total + :id",
                event,
            )
            shard.publish("table=echoes", event, key=event["key"])

    @consumer.query("/tally")
    def tally(self, shard):
        return {key: rest for key, *rest in shard.db.execute("SELECT * FROM tally")}


class InRocksDB(_Tally):
    sources = "table=echoes"
    store = consumer.RocksDB()

    def consume(self, shard, messages):
        for message in messages:
            event = message.value
            events, total, _ = json.loads(shard.db.get(event["key"], "[0, 0, 0]"))
            # The text makes RocksDB flush and compact several times in a run.
            shard.db[event["key"]] = json.dumps([events + 1, total + event["id"], event["text"]])

    @consumer.query("/tally")
    def tally(self, shard):
        return {key: json.loads(value)[:2] for key, value in shard.db.items()}
