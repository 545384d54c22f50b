"""What applications do with PostgreSQL, and what it does to them."""

import os
import shutil
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import dict_row

from newsreel.consumer.recovery import restore, start_over
from newsreel.consumer.state import BrokenStoreError, JSONFile, Postgres, RecoveryError, StateError
from newsreel.consumer.state.base import finished
from newsreel.model.errors import ClosedError, NewerFormatError, NewsreelError
from newsreel.store import notes
from newsreel.testing import BrokerProcess, wait_until
from newsreel.testing.ports import free_port
from newsreel.testing.store_host import StoreHost
from tests.consumer.state.maps import OnPostgres
from tests.support.proxy import Proxy


def ask(dsn, query):
    with psycopg.connect(dsn) as outside:
        return outside.execute(query).fetchall()


class TestPostgres(OnPostgres):
    def test_the_handle_is_psycopgs_own_and_may_be_configured(self, host):
        shard = host.start(host.attach(), None)
        assert type(shard.db) is psycopg.Connection
        shard.db.row_factory, shard.db.cursor_factory = dict_row, psycopg.RawCursor
        shard.begin()
        shard.db.execute("SET search_path TO nowhere")
        shard.commit(b"one", finished())
        host.commit(shard, b"two")
        assert host.attach().promote() == b"two"

    @pytest.mark.parametrize(
        ("given", "in_force"),
        [({}, (25_000, 1, 10)), ({"tcp_user_timeout": 7000, "keepalives_idle": 3}, (7000, 1, 3))],
    )
    def test_the_kernel_is_told_to_give_up_on_a_vanished_server(self, host, given, in_force):
        host.store = Postgres(make_conninfo(host.store.dsn, **given))
        shard = host.start(host.attach(), None)
        with socket.socket(fileno=os.dup(shard.db.fileno())) as connection:
            assert in_force == (
                connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT),
                connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE),
                connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE),
            )

    def test_the_connect_timeout_yields_to_libpqs_variable(self, host, monkeypatch):
        for variable, seconds in ((None, "10"), ("42", "42")):
            if variable:
                monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
            shard = host.attach()
            shard.promote()
            found = {one.keyword: one.val for one in shard.db.pgconn.info}
            assert found[b"connect_timeout"].decode() == seconds
            host.close(shard)

    @pytest.mark.parametrize(
        "end", [lambda db: db.commit(), lambda db: db.execute("COMMIT")], ids=["method", "SQL"]
    )
    def test_the_application_cannot_commit(self, host, store, end):
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        with pytest.raises(psycopg.Error, match=r"forbidden|only_the_shard_may_commit"):
            end(shard.db)
        assert ask(store.dsn, "SELECT * FROM map") == []

    def test_nothing_commits_after_the_application_rolled_back(self, host, store):
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        shard.db.execute("ROLLBACK")
        self.put(shard.db, "b", "1")
        with pytest.raises(StateError, match="the application ended"):
            shard.commit(b"one", finished())
        host.close(shard)
        assert host.state(host.start(host.attach(), b"opened")) == {}

    def test_a_failed_statement_needs_a_savepoint(self, host):
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        with pytest.raises(psycopg.errors.DivisionByZero), shard.db.transaction():
            shard.db.execute("DELETE FROM map; SELECT 1 / 0")
        shard.commit(b"one", finished())
        host.write(shard, a="2")
        with pytest.raises(psycopg.errors.DivisionByZero):
            shard.db.execute("SELECT 1 / 0")
        with pytest.raises(StateError, match="the application went on"):
            shard.commit(b"two", finished())
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    def test_a_query_cannot_write(self, host):
        shard = host.start(host.attach(), None)
        with pytest.raises(StateError, match="Only read"), shard.read() as db:
            self.put(db, "a", "1")
        host.commit(shard, b"one", b="1")
        assert host.state(shard) == {"b": "1"}

    @pytest.mark.parametrize("within", [False, True])
    def test_a_query_that_finds_the_connection_lost_says_so(self, host, store, within):
        shard = host.start(host.attach(), None)
        end = f"SELECT pg_terminate_backend({shard.db.info.backend_pid}, 60000)"
        if not within:
            ask(store.dsn, end)
        with pytest.raises(BrokenStoreError, match="once the database works"), shard.read() as db:
            db.execute(end)

    def test_shards_that_start_at_once_all_make_their_tables(self, host):
        with ThreadPoolExecutor(6) as pool:
            shards = [host.attach(f"s{n}") for n in range(6)]
            started = list(pool.map(lambda shard: host.start(shard, None), shards))
        assert [host.state(shard) for shard in started] == [{}] * 6

    def test_the_next_owner_sees_a_commit_whose_reply_was_lost(self, host, store):
        proxy = Proxy(f"http://127.0.0.1:{conninfo_to_dict(store.dsn)['port']}")
        host.run(proxy.__aenter__())
        host.store = Postgres(make_conninfo(store.dsn, port=proxy.url.rpartition(":")[2]))
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        output = Future()
        with ThreadPoolExecutor(1) as pool:
            committing = pool.submit(shard.commit, b"one", output)
            last = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction' AND query ~ 'SET checkpoint'"  # noqa: E501
            wait_until(lambda: ask(store.dsn, last) and not shard.db.lock.locked())
            proxy.lose_answers = True
            output.set_result(None)
            wait_until(lambda: proxy.lost_bytes)
            host.run(proxy.__aexit__())
            with pytest.raises(StateError, match="cannot commit in PostgreSQL"):
                committing.result()
        host.store = store
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    def test_a_database_that_goes_down_loses_only_the_open_transaction(self, host, postgres):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        host.write(shard, a="2")
        postgres.kill()
        try:
            with pytest.raises(StateError, match="once the database works"):
                shard.commit(b"two", finished())
            with pytest.raises(StateError, match=f"port {postgres.port} failed"):
                host.attach().promote()
        finally:
            postgres.start()
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    @pytest.mark.parametrize(
        "dsn", ["postgresql://u:s3cret@127.0.0.1:{port}/db", "postgres//u:s3cret@127.0.0.1"]
    )
    def test_errors_never_show_the_password(self, host, dsn):
        host.store = Postgres(dsn.format(port=free_port()))
        with pytest.raises(StateError) as caught:
            host.attach().promote()
        assert "s3cret" not in f"{caught.value} {caught.value.__cause__} {host.store}"

    @pytest.mark.parametrize("hinted", [True, False])
    def test_another_database_is_not_taken_for_a_new_shard(self, host, postgres, hinted):
        for _ in range(2):
            host.start(host.attach(), None)
            if not hinted:
                host.lose_keyspace()
            host.store = Postgres(postgres.new_database())
            with pytest.raises(RecoveryError, match="has committed before"):
                host.attach().promote()
            host.run(start_over(host.log()))

    @pytest.mark.parametrize("clean", [True, False])
    def test_nor_is_it_by_a_new_cluster_on_the_old_bucket(self, store, postgres, tmp_path, clean):
        (bucket := tmp_path / "bucket").mkdir()
        broker = BrokerProcess(tmp_path / "broker", store=bucket)
        with broker, StoreHost(store, self, broker.url, tmp_path) as host:
            host.commit(host.start(host.attach(), None), b"one", a="1")
            wait_until(lambda: notes.read_journal_note(bucket.as_uri(), host.log().name))
            host.lose_keyspace()
            broker.terminate() if clean else broker.kill()
            shutil.rmtree(broker.data)
            broker.start()
            host.store = Postgres(postgres.new_database())
            with pytest.raises(NewsreelError, match="journals restore"):
                host.attach().promote()
            host.run(host.client.restore())
            with pytest.raises(RecoveryError, match="has committed before"):
                host.attach().promote()
            host.store = store
            assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    def test_a_shard_whose_first_open_failed_is_still_new(self, host):
        host.attach().promote()
        assert host.attach().promote() is None

    def test_an_embedded_store_does_not_take_its_place(self, host, tmp_path):
        host.start(host.attach(), None)
        with pytest.raises(RecoveryError, match="in a database of its own"):
            host.run(restore(host.log(), tmp_path / "look"))
        host.store = JSONFile()
        for _ in range(2):
            with pytest.raises(RecoveryError, match="another kind of store, external, than"):
                host.attach().promote()
            host.lose_keyspace()

    def test_a_newer_row_is_refused(self, host, store):
        host.start(host.attach(), None)
        row = ask(store.dsn, "UPDATE newsreel_checkpoints SET version = 2 RETURNING *")
        with pytest.raises(NewerFormatError, match=r"newsreel_checkpoints .* format version 2"):
            host.attach().promote()
        assert ask(store.dsn, "SELECT * FROM newsreel_checkpoints") == row

    def test_a_start_that_waits_for_a_lock_can_be_interrupted(self, host):
        host.attach("still-opening").promote()
        waiting = host.attach()
        threading.Timer(0.2, waiting.interrupt).start()
        with pytest.raises(ClosedError):
            waiting.promote()
