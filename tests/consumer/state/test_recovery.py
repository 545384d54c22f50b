"""Recovery logs on a real broker: pruning, missing pieces and lost hints."""

import json
import random
import shutil
import threading
import tracemalloc

import apsw
import pytest
import rocksdict

from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Put
from newsreel.consumer.recovery import prune, records, restore, start_over, sweep, write_off
from newsreel.consumer.recovery.log import FRAGMENT_BYTES, base_of
from newsreel.consumer.state import FencedError, JSONFile, RecoveryError, RocksDB, SQLite, rocksdb
from newsreel.consumer.state.base import finished
from newsreel.model.errors import ClosedError, InvalidInputError, NewerFormatError, NewsreelError
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.store import notes
from newsreel.testing import BrokerProcess, wait_until
from newsreel.testing.store_host import StoreHost
from tests.consumer.state.maps import OnJSONFile, OnRocksDB, OnSQLite
from tests.support.proxy import Proxy


@pytest.fixture
def eager(monkeypatch):
    """Sweeps, images and prunes come after kilobytes, and a sweep takes many commits."""
    monkeypatch.setattr(sweep, "SLACK_BYTES", 1000)
    monkeypatch.setattr(sweep, "_MIN_STEP_BYTES", 3000)
    monkeypatch.setattr(rocksdb, "MIN_WAL_BYTES", 0)
    monkeypatch.setattr("newsreel.consumer.recovery.log.FRAGMENT_BYTES", 64 << 10)
    monkeypatch.setattr("newsreel.consumer.recovery.log._PIN_REFRESH_SECONDS", 0.02)
    monkeypatch.setattr("newsreel.consumer.recovery.recorder._PRUNE_PAUSE_SECONDS", 0.02)


def first(host):
    return host.run(host.client.journal(host.log().name)).first


def head(host):
    return host.run(host.client.head(host.log().name)).offset


def flush(host):
    host.run(host.client.flush(host.log().name))
    return head(host)


def delete_file(broker, host, begin):
    [file] = (broker.store / host.log().name).glob(f"{begin:016x}-*")
    content = file.read_bytes()
    file.unlink()
    return lambda: file.write_bytes(content)


class EveryEmbeddedStore:
    def churn(self, host, shard, until):
        rng = random.Random(0)

        def step():
            for _ in range(5):
                host.commit(
                    shard, b"churned", **{f"k{rng.randrange(5)}": rng.randbytes(9000).hex()}
                )
            return until()

        wait_until(step, 120)

    def test_histories_with_constant_sweeping_and_pruning(self, host, eager):
        def let_it_prune(step):
            # Primaries here are too short-lived to get to it otherwise.
            if step % 25 == 24:
                base = base_of(host.run(host.client.head(host.log().name)))
                wait_until(lambda: (hint := host.run(host.log().hint())) and hint.base == base)
                flush(host)
                host.run(prune(host.log()))
            if step == 74:
                # A standby's pin may lag. What follows must meet a log that has been pruned.
                wait_until(lambda: host.run(prune(host.log())) or first(host), 60)

        host.run_history(seed=10, steps=100, each=let_it_prune)
        assert first(host) > 0

    def test_five_failures_right_after_recovery_then_a_prune(self, host, eager):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"old", old="never written again")
        self.churn(host, shard, lambda: first(host))
        expected = host.state(shard)
        for attempt in range(5):
            host.close(shard)
            shard = host.attach()
            if attempt % 2:
                host.start(shard, b"churned")
            else:
                assert shard.promote() == b"churned"
        host.close(shard)
        flush(host)
        host.run(prune(host.log()))
        assert host.state(host.start(host.attach(), b"churned")) == expected

    def test_the_state_outlives_the_keyspace_and_the_registers(self, host, eager):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"old", old="never written again")
        self.churn(host, shard, lambda: first(host))
        expected = host.state(shard)
        host.lose_keyspace()
        assert host.state(host.start(host.attach(), b"churned")) == expected
        host.lose_keyspace()
        gone = {"author": None, "base": None}
        host.run(host.client.append(host.log().name, b"", set_registers=gone))
        assert host.state(host.start(host.attach(), b"churned")) == expected

    def test_overwriting_a_megabyte_10000_times_keeps_the_log_short(self, host):
        shard = host.start(host.attach(), None)
        rng, files = random.Random(0), 0
        for _ in range(50):
            host.commit(shard, b"", **{f"k{n}": rng.randbytes(2500).hex() for n in range(200)})
            files = max(files, sum(shard.sizes().values()))
        # How large RocksDB's files get depends on when its compactions run.
        limit = 4 * files + sweep.SLACK_BYTES + 2 * FRAGMENT_BYTES
        assert head(host) > 50e6
        wait_until(lambda: head(host) - first(host) < limit, 120, "a short log")
        assert host.state(host.start(host.attach(), b"")) == host.state(shard)

    def test_restore_gives_the_last_commit_in_the_stores_own_format(self, host, tmp_path):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        host.write(shard, a="2")
        restored = host.run(restore(host.log(), tmp_path / "look"))
        assert (restored.kind, restored.checkpoint) == (type(host.store).__name__, b"one")
        assert restored.files == sorted((tmp_path / "look").iterdir())
        assert self.items(self.open_copy(tmp_path / "look")) == {"a": "1"}
        shard.commit(b"undisturbed", finished()).result()
        with pytest.raises(InvalidInputError, match="not an empty folder"):
            host.run(restore(host.log(), tmp_path / "look"))

    @pytest.mark.parametrize("name", ["state.db-journal", "conftest.py"])
    def test_a_log_with_a_file_that_is_not_its_stores_is_refused(self, host, tmp_path, name):
        host.close(host.start(host.attach(), None))
        forged = [records.Write(name, 0, b"x"), records.Commit(type(host.store).__name__, 0, b"")]
        host.run(host.client.append(host.log().name, b"".join(map(records.encode, forged))))
        for read in (host.attach().promote, lambda: host.run(restore(host.log(), tmp_path / "to"))):
            with pytest.raises(RecoveryError, match=f"holds the file '{name}'"):
                read()
        assert not any((tmp_path / "to").iterdir())


class TestSQLite(OnSQLite, EveryEmbeddedStore):
    def open_copy(self, folder):
        return apsw.Connection(str(folder / "state.db"))

    def test_memory_stays_bounded_with_a_large_transaction(self, host, monkeypatch):
        monkeypatch.setattr("newsreel.consumer.recovery.recorder._MAX_MEMORY_BYTES", 1 << 20)
        shard = host.start(host.attach(), None)
        tracemalloc.start()
        try:
            shard.begin()
            for key in range(30):
                shard.db.execute("INSERT INTO map VALUES (?, zeroblob(1000000))", (key,))
            shard.commit(b"large", finished()).result()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 18e6
        recovered = host.start(host.attach(), b"large")
        assert recovered.db.execute("SELECT sum(length(value)) FROM map").get == 30e6


class TestRocksDB(OnRocksDB, EveryEmbeddedStore):
    def open_copy(self, folder):
        db = rocksdict.Rdict(str(folder), rocksdict.Options())
        db.set_loads(RocksDB().loads)
        return db


class TestJSONFile(OnJSONFile, EveryEmbeddedStore):
    def open_copy(self, folder):
        return json.loads((folder / "state.json").read_text())

    def three_files(self, host):
        shard = host.start(host.attach(), None)
        ends = []
        for key in "abc":
            host.commit(shard, key.encode(), **{key: "1"})
            ends.append(flush(host))
        host.close(shard)
        return ends

    @pytest.mark.parametrize("hinted", [True, False])
    @pytest.mark.parametrize("missing", range(3))
    def test_a_missing_piece_fails_naming_its_range(self, host, newsreel_broker, missing, hinted):
        offsets = [0, *self.three_files(host)]
        begin, end = offsets[missing : missing + 2]
        if not hinted:
            host.lose_keyspace()
        put_back = delete_file(newsreel_broker, host, begin)
        for start in (host.attach().promote, lambda: host.attach().stand_by().result()):
            with pytest.raises(RecoveryError, match=f"from {begin} to {end} of") as caught:
                start()
            assert (caught.value.begin, caught.value.end) == (begin, end)
        assert head(host) == offsets[-1]
        put_back()
        assert host.state(host.start(host.attach(), b"c")) == dict.fromkeys("abc", "1")

    def test_a_log_that_someone_pruned_whole_is_not_taken_for_a_new_one(self, host):
        *_, end = self.three_files(host)
        host.run(host.client.prune(host.log().name, end=end))
        host.lose_keyspace()
        with pytest.raises(RecoveryError, match=rf"from 0 to {end} .* were pruned"):
            host.attach().promote()
        host.run(start_over(host.log()))
        host.commit(host.start(host.attach(), None), b"new", z="1")
        assert host.state(host.start(host.attach(), b"new")) == {"z": "1"}

    def test_nor_is_an_empty_journal_in_place_of_the_log(self, host, tmp_path):
        self.three_files(host)
        with BrokerProcess(tmp_path / "other") as other:
            host.run(host.client.close())
            host.client = JournalClient(other.url)
            with pytest.raises(RecoveryError, match="the journal ends too early"):
                host.attach().promote()

    def test_nor_is_another_kind_of_store(self, host):
        self.three_files(host)
        host.store = SQLite()
        for _ in range(2):
            with pytest.raises(RecoveryError, match="another kind of store, JSONFile, than"):
                host.attach().promote()
            host.lose_keyspace()

    def test_starting_over_fences_the_primary_and_empties_standbys(self, host):
        old, standby = host.start(host.attach(), None), host.attach()
        host.commit(old, b"one", a="1")
        standby.stand_by().result()
        host.run(start_over(host.log()))
        with pytest.raises(FencedError):
            host.commit(old, b"two")
        assert host.state(host.start(standby, None)) == {}

    def test_only_a_lost_tail_can_be_written_off(self, host, newsreel_broker):
        a, b, c = self.three_files(host)
        put_back = delete_file(newsreel_broker, host, a)
        with pytest.raises(InvalidInputError, match="has not lost its tail"):
            host.run(write_off(host.log()))
        put_back()
        delete_file(newsreel_broker, host, b)
        assert host.run(write_off(host.log())) == (b, c)
        host.commit(host.start(host.attach(), b"b"), b"d", d="1")
        assert host.state(host.start(host.attach(), b"d")) == dict.fromkeys("abd", "1")

    def test_what_was_written_off_stays_so_if_it_turns_up(self, host, newsreel_broker):
        _, lost, _ = self.three_files(host)
        standby = host.attach()
        standby.stand_by().result()
        put_back = delete_file(newsreel_broker, host, lost)
        host.run(write_off(host.log()))
        host.start(host.attach(), b"b")
        assert host.state(host.start(standby, b"b")) == dict.fromkeys("ab", "1")
        put_back()
        assert host.state(host.start(host.attach(), b"b")) == dict.fromkeys("ab", "1")

    def test_a_damaged_file_fails_until_it_is_mended(self, host, newsreel_broker):
        self.three_files(host)
        file = sorted((newsreel_broker.store / host.log().name).iterdir())[1]
        content = file.read_bytes()
        file.write_bytes(content[:-5] + bytes(5))
        with pytest.raises(NewsreelError, match=file.name[:33]):
            host.attach().promote()
        file.write_bytes(content)
        assert host.state(host.start(host.attach(), b"c")) == dict.fromkeys("abc", "1")

    @pytest.mark.parametrize("clean", [True, False])
    def test_a_new_cluster_recovers_from_the_bucket_alone(self, tmp_path, eager, clean):
        bucket = tmp_path / "bucket"
        bucket.mkdir()

        def is_noted(log):
            note = notes.read_journal_note(bucket.as_uri(), log.name)
            return note is not None and list(note.gaps) == list(log.gaps)

        broker = BrokerProcess(tmp_path / "broker", store=bucket)
        with broker, StoreHost(JSONFile(), self, broker.url, tmp_path) as host:
            shard = host.start(host.attach(), None)
            self.churn(host, shard, lambda: first(host))
            expected = host.state(shard)
            host.lose_keyspace()
            flush(host)
            # A prune is noted in the bucket a little after it is done.
            wait_until(lambda: is_noted(host.run(host.client.journal(host.log().name))))
            broker.terminate() if clean else broker.kill()
            shutil.rmtree(broker.data)
            broker.start()
            with pytest.raises(NewsreelError, match="journals restore"):
                host.attach().promote()
            host.run(host.client.restore())
            if not clean:
                with pytest.raises(RecoveryError, match="--accept-loss"):
                    host.attach().promote()
                host.run(write_off(host.log()))
            host.start(host.attach(), b"churned")
            assert host.state(host.start(host.attach(), b"churned")) == expected

    def test_pruning_waits_for_a_recovery_under_way(self, host, eager):
        shard = host.start(host.attach(), None)
        self.churn(host, shard, lambda: first(host))
        needed = head(host)
        pin = host.log().pinned(lambda: needed)
        host.run(pin.__aenter__())
        self.churn(host, shard, lambda: host.run(host.log().hint()).base > needed + 500_000)
        host.run(prune(host.log()))
        assert first(host) <= needed
        host.run(pin.__aexit__(None, None, None))
        wait_until(lambda: first(host) > needed, what="pruning, with no further commit")

    def test_a_standby_that_was_left_behind_starts_again(self, host, eager, newsreel_broker):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", deleted="1")
        proxy = host.run(Proxy(newsreel_broker.url).__aenter__())
        direct, host.client = host.client, JournalClient(proxy.url)
        standby = host.attach()
        slow, host.client = host.client, direct
        standby.stand_by().result()
        proxy.lose_answers = True
        left_at = head(host)

        def is_left_behind():
            for pin in host.run(host.keyspace.range("pins/")).changed:
                host.run(host.keyspace.revoke(pin.lease))
            return first(host) > left_at

        host.commit(shard, b"two", deleted=None)
        self.churn(host, shard, is_left_behind)
        proxy.lose_answers = False
        host.loop.call_soon_threadsafe(proxy.cut)
        assert host.state(host.start(standby, b"churned")) == host.state(shard)
        host.close(standby)
        host.run(slow.close())
        host.run(proxy.__aexit__())

    def test_a_standby_takes_over_without_reading_the_log_again(self, host, newsreel_broker):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        flush(host)
        standby = host.attach()
        standby.stand_by().result()
        delete_file(newsreel_broker, host, 0)
        assert host.state(host.start(standby, b"one")) == {"a": "1"}

    @pytest.mark.parametrize("retried", [False, True])
    def test_a_commit_whose_reply_was_lost_counts_once(self, host, newsreel_broker, retried):
        proxy = host.run(Proxy(newsreel_broker.url).__aenter__())
        direct, host.client = host.client, JournalClient(proxy.url)
        shard = host.start(host.attach(), None)
        cut_off, host.client = host.client, direct
        before = head(host)
        proxy.lose_answers = True
        host.write(shard, a="1")
        committing = shard.commit(b"one", finished())
        end = wait_until(lambda: proxy.lost_bytes and head(host) > before and head(host))
        if retried:
            proxy.lose_answers = False
            host.loop.call_soon_threadsafe(proxy.cut)
            committing.result()
        host.close(shard)
        host.run(cut_off.close())
        host.run(proxy.__aexit__())
        assert head(host) == end
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    def test_a_recovery_that_waits_for_brokers_can_be_interrupted(self, host, newsreel_broker):
        proxy = host.run(Proxy(newsreel_broker.url).__aenter__())
        proxy.lose_answers = True
        host.run(host.client.close())
        host.client = JournalClient(proxy.url, timeout=600)
        shard = host.attach()
        threading.Timer(0.2, shard.interrupt).start()
        with pytest.raises(ClosedError):
            shard.promote()
        host.close(shard)
        host.run(proxy.__aexit__())

    def test_foreign_bytes_in_the_log_stop_the_shard(self, host):
        shard = host.start(host.attach(), None)
        stray = host.run(host.client.append(host.log().name, b'{"not": "a record"}\n'))
        with pytest.raises(FencedError):
            host.commit(shard, b"one")
        with pytest.raises(RecoveryError, match=f"cannot be read at offset {stray.begin}"):
            host.attach().promote()

    @pytest.mark.parametrize("size", [20, 100_000])
    def test_a_newer_log_is_refused_and_left_alone(self, host, tmp_path, caplog, size):
        host.start(host.attach(), None)
        standby = host.attach()
        standby.stand_by().result()
        newer = host.run(host.client.append(host.log().name, b"NRL\x02" + bytes(size)))
        wait_until(lambda: "format version 2" in caplog.text)
        for start in (
            standby.promote,
            host.attach().promote,
            lambda: host.run(restore(host.log(), tmp_path / "look")),
        ):
            with pytest.raises(NewerFormatError, match=f"from offset {newer.begin} is a recovery"):
                start()
        assert head(host) == newer.end

    def test_so_is_a_newer_hint(self, host):
        *_, end = self.three_files(host)
        hint = Put(f"hints/{host.log().name}", b'{"version":2}')
        host.run(host.keyspace.transact({}, [hint]))
        for start in (host.attach().promote, lambda: host.run(prune(host.log()))):
            with pytest.raises(NewerFormatError, match=f"{hint.key}.* format version 2"):
                start()
        assert (head(host), host.run(host.keyspace.get(hint.key)).value) == (end, hint.value)

    def test_a_spec_of_the_users_is_kept_unless_it_has_a_retention(self, host):
        spec = JournalSpec(host.log().name, sync=True)
        host.run(host.client.apply(spec))
        host.start(host.attach(), None)
        assert host.run(host.client.journal(spec.name)).spec == spec
        host.run(host.client.apply(JournalSpec(spec.name, fragment=FragmentSpec(retention=60))))
        with pytest.raises(RecoveryError, match="has a retention"):
            host.attach().promote()

    def test_a_shard_with_no_log_has_nothing_to_prune_or_restore(self, host, tmp_path):
        assert host.run(prune(host.log())) == []
        with pytest.raises(RecoveryError, match="holds no state"):
            host.run(restore(host.log(), tmp_path / "look"))
