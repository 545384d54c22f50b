"""What applications do with SQLite."""

import random

import apsw
import pytest

from newsreel.consumer.recovery import sweep
from newsreel.consumer.recovery.log import base_of
from newsreel.consumer.state import StateError, sqlite
from newsreel.consumer.state.base import finished
from tests.consumer.state.maps import OnSQLite

FILL = """
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
INSERT OR REPLACE INTO map SELECT 'row' || i, hex(randomblob(1000)) FROM n"""


class TestSQLite(OnSQLite):
    def test_the_handle_is_apsws_own(self, host):
        assert type(host.start(host.attach(), None).db) is apsw.Connection

    def test_a_recovered_trigger_calls_only_what_is_marked_harmless(self, host):
        shard = host.start(host.attach(), None)
        shard.begin()
        shard.db.execute(
            "CREATE VIRTUAL TABLE words USING fts5(text);"
            "CREATE TRIGGER planted AFTER INSERT ON map"
            " BEGIN INSERT INTO words VALUES (own(new.key)); END"
        )
        shard.commit(b"one", finished()).result()
        shard, calls = host.start(host.attach(), b"one"), []
        shard.db.create_scalar_function("own", calls.append)
        with pytest.raises(apsw.SQLError, match="unsafe use of own"):
            host.write(shard, a="1")
        shard.db.create_scalar_function("own", calls.append, flags=apsw.SQLITE_INNOCUOUS)
        self.put(shard.db, "b", "2")
        assert calls == ["b"]

    @pytest.mark.parametrize("statement", ["BEGIN", "COMMIT", "END", "ROLLBACK"])
    def test_the_application_cannot_end_the_transaction(self, host, statement):
        shard = host.attach()
        shard.promote()
        self.prepare(shard.db)
        # In `open` they are allowed, and must not stay so through the statement cache.
        for allowed in ("BEGIN", "COMMIT", "BEGIN", "END", "BEGIN", "ROLLBACK"):
            shard.db.execute(allowed)
        host.commit(shard, b"one", a="1")
        host.write(shard, a="2")
        with pytest.raises(StateError, match="use `with db:` or a SAVEPOINT"):
            shard.db.execute(statement)
        host.undo(shard, b"undone")
        assert host.state(shard) == {"a": "1"}

    def test_nor_can_it_with_an_authorizer_of_its_own(self, host):
        shard = host.start(host.attach(), None)
        shard.db.authorizer = None
        host.write(shard, a="1")
        with pytest.raises(apsw.ConstraintError):
            shard.db.execute("COMMIT")
        with pytest.raises(StateError, match="rolled the shard's transaction back"):
            shard.commit(b"one", finished())
        assert host.state(host.start(host.attach(), b"opened")) == {}

    def test_with_blocks_and_savepoints_nest_in_the_transaction(self, host):
        shard = host.start(host.attach(), None)
        db = shard.db
        shard.begin()
        with db:
            self.put(db, "kept", "1")
        with pytest.raises(apsw.ConstraintError), db:
            db.execute("INSERT INTO map VALUES ('undone', ''); INSERT INTO map VALUES ('kept', '')")
        db.execute("SAVEPOINT s; DELETE FROM map; ROLLBACK TO s; RELEASE s")
        shard.commit(b"one", finished()).result()
        shard.begin()
        with db:
            self.put(db, "released, then rolled back", "1")
        host.undo(shard, b"undone")
        with shard.read() as reader, reader:
            assert self.items(reader) == {"kept": "1"}
        assert host.state(host.start(host.attach(), b"undone")) == {"kept": "1"}

    def test_half_a_transaction_never_commits_after_sqlite_rolled_back(self, host):
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        with pytest.raises(apsw.ConstraintError):
            shard.db.execute("INSERT OR ROLLBACK INTO map VALUES ('a', '2')")
        with pytest.raises(apsw.ConstraintError):
            self.put(shard.db, "alone", "1")
        shard.db.execute("SAVEPOINT again; INSERT INTO map VALUES ('b', '1')")
        with pytest.raises(StateError, match="rolled the shard's transaction back"):
            shard.commit(b"one", finished())
        assert host.state(host.start(host.attach(), b"opened")) == {}

    def test_open_may_vacuum_checkpoint_and_configure(self, host):
        shard = host.start(host.attach(), None)
        shard.begin()
        shard.db.execute(FILL, (500,))
        shard.commit(b"full", finished()).result()
        shard = host.attach()
        shard.promote()
        shard.db.execute(
            "PRAGMA foreign_keys=ON; PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=1;"
            "DELETE FROM map WHERE key != 'row7'; PRAGMA wal_checkpoint(TRUNCATE);"
            "PRAGMA auto_vacuum=FULL; VACUUM; PRAGMA wal_checkpoint(RESTART);"
            "CREATE VIRTUAL TABLE words USING fts5(text); INSERT INTO words VALUES ('hello you');"
            "PRAGMA user_version=7"
        ).fetchall()
        shard.db.row_trace = lambda _, row: {"row": row}
        host.commit(shard, b"small")
        host.commit(shard, b"more", a="1")
        shard = host.start(host.attach(), b"more")
        assert host.state(shard).keys() == {"row7", "a"}
        assert shard.db.execute("SELECT * FROM words('hello')").get == "hello you"
        assert shard.db.pragma("user_version") == 7
        assert shard.db.pragma("page_count") < 20

    @pytest.mark.parametrize(
        ("statement", "why"),
        [
            ("PRAGMA journal_mode=OFF", "must keep journal_mode=wal"),
            ("PRAGMA locking_mode=EXCLUSIVE", "Drop that PRAGMA"),
            ("ATTACH '{folder}/other.db' AS other", "would not be recovered"),
        ],
    )
    def test_what_would_escape_the_log_is_refused(self, host, tmp_path, statement, why):
        shard = host.attach()
        shard.promote()
        with pytest.raises(StateError, match=why):
            shard.db.execute(statement.format(folder=tmp_path))

    def test_a_query_cannot_write(self, host):
        shard = host.start(host.attach(), None)
        with pytest.raises(StateError, match="a query wrote"), shard.read() as db:
            self.put(db, "a", "1")
        host.commit(shard, b"one", b="1")
        assert host.state(shard) == {"b": "1"}

    @pytest.mark.parametrize("auto_vacuum", ["NONE", "FULL"])
    def test_histories_that_spill_shrink_and_restart_the_wal(self, host, monkeypatch, auto_vacuum):
        monkeypatch.setattr(sqlite, "_CHECKPOINT_BYTES", 150_000)
        monkeypatch.setattr(sweep, "SLACK_BYTES", 0)
        monkeypatch.setattr(sweep, "_MIN_STEP_BYTES", 5000)
        rng, bases = random.Random(auto_vacuum), set()
        shard = host.start(host.attach(), None)
        for step in range(80):
            if step % 20 == 0 or rng.random() < 0.1:
                shard.rollback()
                shard.db.execute(
                    f"PRAGMA cache_size=10; PRAGMA auto_vacuum={auto_vacuum}; VACUUM;"
                    "PRAGMA wal_checkpoint(TRUNCATE); DELETE FROM map WHERE key LIKE '%7'"
                ).fetchall()
            shard.begin()
            for _ in range(rng.randrange(3)):
                shard.db.execute("SAVEPOINT s")
                shard.db.execute(FILL, (rng.choice([1, 1, 30, 100]),))
                shard.db.execute("DELETE FROM map WHERE key > ?", (f"row{rng.randrange(200)}",))
                shard.db.execute(rng.choice(["RELEASE s", "RELEASE s", "ROLLBACK TO s"]))
            if step % 20 and rng.random() < 0.2:
                host.undo(shard, b"last")
            else:
                shard.commit(b"last", finished()).result()
            expected = host.state(shard)
            if step % 20 == 19:
                bases.add(base_of(host.run(host.client.head(host.log().name))))
                shard = host.start(host.attach(), b"last")
                assert host.state(shard) == expected
        assert len(bases) == 4
