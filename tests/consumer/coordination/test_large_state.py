"""A shard with millions of keys, which no process can recover in an instant."""

import threading

from newsreel.consumer import Application, SQLite, Store, query
from newsreel.testing import wait_until
from tests.consumer.conftest import shards_of

KEYS = 2_000_000
FILL = """
    WITH RECURSIVE n(key) AS (SELECT 1 UNION ALL SELECT key + 1 FROM n LIMIT ?)
    INSERT INTO seen SELECT key FROM n
"""


class Seen(Application):
    hot_standbys = 1

    def open(self, shard):
        shard.db.execute("CREATE TABLE IF NOT EXISTS seen (key INTEGER PRIMARY KEY)")

    def consume(self, shard, messages):
        for message in messages:
            if "fill" in message.value:
                shard.db.execute(FILL, (message.value["fill"],))
            else:
                shard.db.execute("INSERT INTO seen VALUES (NULL)")

    @query("/count")
    def count(self, shard):
        return shard.db.execute("SELECT count(*) FROM seen").get


class Observed(Store):
    """One process's SQLite. `crash` fails it for good, and a promotion waits for `may_promote`."""

    def __init__(self):
        self.attached = 0
        self.crash = False
        self.promoting, self.may_promote = threading.Event(), threading.Event()
        self.may_promote.set()

    def attach(self, context):
        def check():
            if self.crash:
                raise OSError("the disk is gone")

        def promote():
            self.promoting.set()
            assert self.may_promote.wait(60)
            return real_promote()

        check()
        self.attached += 1
        store = SQLite().attach(context)
        real_promote, real_begin = store.promote, store.begin
        store.promote, store.begin = promote, lambda: check() or real_begin()
        return store


def test_a_standby_takes_over_millions_of_keys_through_a_rebalance(setup):
    def roles():
        return [one.role for shard in shards_of(first) for one in shard.replicas]

    setup.table()
    stores = [Observed() for _ in range(4)]
    first = setup.run(Seen, store=stores[0])
    first.publish(setup.source, [{"fill": KEYS}])
    first.catch_up()
    second = setup.run(Seen, store=stores[1])
    wait_until(lambda: roles() == ["primary", "standby"], 60)

    stores[1].may_promote.clear()
    stores[0].crash = True
    first.publish(setup.source, [{}])
    assert stores[1].promoting.wait(60)
    # While the heir is recovering, two processes join and the failed one leaves.
    others = [setup.run(Seen, store=store) for store in stores[2:]]
    first.__exit__()
    stores[1].may_promote.set()
    assert others[0].query("/count", after="head", timeout=60) == KEYS + 1
    # It led from the copy that it had, without a second recovery.
    assert stores[1].attached == 1
    first = second
    wait_until(lambda: roles() == ["primary", "standby"], 60)

    second.__exit__()
    others[0].publish(setup.source, [{}])
    assert others[1].query("/count", after="head", timeout=60) == KEYS + 2
