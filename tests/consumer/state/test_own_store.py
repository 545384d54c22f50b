"""The store that the manual shows, which has only the public interface to go by."""

import pytest

from newsreel.consumer import Application, RecoveryError
from newsreel.testing import Runner, ShardFailedError, StoreContract
from tests.consumer.stores import DOCUMENTED


@pytest.fixture
def store(tmp_path):
    return DOCUMENTED["SharedDict"](tmp_path / "shared.db")


class TestSharedDict(StoreContract):
    def put(self, db, key, value):
        if value is None:
            db.pop(key, None)
        else:
            db[key] = value

    def items(self, db):
        return dict(db)

    def test_it_is_refused_when_it_has_forgotten_a_shard(self, host, store):
        host.start(host.attach(), None)
        host.lose_keyspace()
        store.path.unlink()
        with pytest.raises(RecoveryError, match="has committed before"):
            host.attach().promote()


def test_an_application_runs_on_it_and_never_starts_empty_again(store):
    class Tally(Application):
        sources = "table=in"

        def consume(self, shard, messages):
            shard.db["n"] = shard.db.get("n", 0) + len(messages)

    Tally.store = store
    with Runner(Tally) as app:
        for total in (2, 4):
            app.restart()
            app.publish("table=in", [{}, {}])
            assert app.read(lambda shard: shard.db["n"]) == {"in/part-000": total}
        store.path = store.path.with_name("another.db")
        app.restart()
        with pytest.raises(ShardFailedError, match="has committed before"):
            app.catch_up()
