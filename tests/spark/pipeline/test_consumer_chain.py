"""Exactly once from a consumer, through a pipeline, into another consumer."""

from newsreel.consumer import Application, JSONFile
from newsreel.testing import Runner
from tests.spark.support import make_table


def test_only_committed_rows_pass_down_the_chain(run, client, name):
    class Copy(Application):
        store, sources, dead_letters = JSONFile(), f"table={name}in", f"table={name}dead"

        def consume(self, shard, messages):
            for message in messages:
                # So many rows are appended before their transaction ends, or is rolled back.
                for _ in range(10_000):
                    shard.publish(f"table={name}copied", {"id": message.value["id"]})
                shard.db["last"] = 1 // message.value["id"]

    class Sum(Application):
        store, sources = JSONFile(), f"table={name}doubled"

        def consume(self, shard, messages):
            shard.db["sum"] = shard.db.get("sum", 0) + sum(one.value["id"] for one in messages)

    Copy.name, Sum.name = f"{name}copy", f"{name}sum"
    make_table(client, f"{name}copied", {"id": "bigint"})
    with Runner(Copy, client.url) as first, Runner(Sum, client.url) as last:
        for ids, total in [([1, 0, 2], 60_000), ([0, 4], 140_000)]:
            first.publish(Copy.sources, [{"id": id} for id in ids])
            first.catch_up()
            first.restart()
            run('"@doubled": {sql: "SELECT 2 * id AS id FROM @copied"}')
            assert sum(last.read(lambda shard: shard.db.get("sum", 0)).values()) == total
            last.restart()
