"""What applications do with RocksDB."""

import os
import pickle
import random
from pathlib import Path

import pytest
import rocksdict

from newsreel.consumer.recovery import records
from newsreel.consumer.state import BrokenStoreError, RocksDB, StateError
from newsreel.consumer.state.base import finished
from newsreel.consumer.state.rocksdb_wal import count_writes, pickles_in
from tests.consumer.state.maps import OnRocksDB
from tests.consumer.state.test_values import USUAL, Calls, Session, same


def tiny_buffers():
    options = rocksdict.Options()
    options.set_write_buffer_size(64 << 10)
    options.set_enable_blob_files(True)
    options.set_min_blob_size(8000)
    return options


def plant_pickle(db, key, value):
    """As release 0.1.0 stored it. A commit checks only what is in the write-ahead log."""
    unlogged = rocksdict.WriteOptions()
    unlogged.disable_wal = True
    db.set_dumps(pickle.dumps)
    db.put(key, value, unlogged)


class TestRocksDB(OnRocksDB):
    def test_the_handle_is_rocksdicts_own_and_has_no_keys_of_ours(self, host):
        shard = host.start(host.attach(), None)
        assert type(shard.db) is rocksdict.Rdict
        assert host.state(shard) == {}

    def test_a_small_commit_logs_little(self, host):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"", **{f"k{n}": "x" * 100 for n in range(1000)})
        before = host.run(host.client.head(host.log().name)).offset
        host.commit(shard, b"", a="1")
        assert host.run(host.client.head(host.log().name)).offset - before < 200

    def test_small_writes_reach_the_disk_only_with_their_commit(self, host):
        shard = host.start(host.attach(), None)
        [wal] = Path(shard.db.path()).glob("*.log")
        before = wal.stat().st_size
        host.write(shard, a="1", b="2")
        assert wal.stat().st_size == before
        shard.commit(b"one", finished()).result()
        assert wal.stat().st_size > before
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1", "b": "2"}

    def test_column_families_are_recovered_made_and_dropped(self, host):
        host.store = RocksDB(column_families={"declared": None})
        shard = host.start(host.attach(), None)
        shard.begin()
        shard.db.get_column_family("declared")["a"] = 1
        shard.db.create_column_family("made")["b"] = 2
        shard.db.create_column_family("dropped")["c"] = 3
        shard.commit(b"one", finished()).result()
        shard.begin()
        shard.db.drop_column_family("dropped")
        shard.commit(b"two", finished()).result()
        shard.begin()
        kept = shard.db.create_column_family("undone")
        kept["d"] = 4
        host.undo(shard, b"two")
        for db in (shard.db, host.start(host.attach(), b"two").db):
            found = {
                name: dict(db.get_column_family(name).items()) for name in db.list_cf(db.path())
            }
            assert found == {"default": {}, "declared": {"a": 1}, "made": {"b": 2}}

    def test_writes_that_skip_the_write_ahead_log_are_kept(self, host):
        shard = host.start(host.attach(), None)
        unlogged = rocksdict.WriteOptions()
        unlogged.disable_wal = True
        host.write(shard, a="1")
        shard.db.put("b", "2", unlogged)
        shard.commit(b"one", finished()).result()
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1", "b": "2"}

    def test_an_ingested_file_is_kept(self, host, tmp_path):
        shard = host.start(host.attach(), None)
        writer = rocksdict.SstFileWriter()
        writer.open(str(tmp_path / "bulk.sst"))
        writer["bulk"] = "1"
        writer.finish()
        shard.begin()
        shard.db.ingest_external_file([str(tmp_path / "bulk.sst")])
        shard.commit(b"one", finished()).result()
        assert host.state(host.start(host.attach(), b"one")) == {"bulk": "1"}

    def test_what_was_flushed_and_compacted_still_rolls_back(self, host):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        host.write(shard, a="2", b="2")
        shard.db.flush()
        shard.db.compact_range(None, None)
        host.undo(shard, b"two")
        host.commit(shard, b"two", c="3")
        assert host.state(host.start(host.attach(), b"two")) == {"a": "1", "c": "3"}

    def test_raw_mode_batches_and_range_deletes(self, host):
        host.store = RocksDB(lambda: rocksdict.Options(raw_mode=True))
        shard = host.start(host.attach(), None)
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key in (b"a", b"b", b"c"):
            batch[key] = key
        shard.begin()
        shard.db.write(batch)
        shard.db.delete_range(b"a", b"c")
        shard.commit(b"one", finished()).result()
        assert host.state(host.start(host.attach(), b"one")) == {b"c": b"c"}

    @pytest.mark.parametrize("then", [dict, {}.popitem], ids=["returns", "raises"])
    def test_what_a_query_writes_is_neither_shown_nor_committed(self, host, then):
        shard = host.start(host.attach(), None)

        def query():
            with shard.read() as db:
                db["a"] = "1"
                then()

        for use in (query, shard.read().__enter__, shard.begin):
            with pytest.raises(BrokenStoreError, match="outside a transaction, by a query"):
                use()

    def test_usual_values_are_recovered_however_they_were_written(self, host):
        shard = host.start(host.attach(), None)
        shard.begin()
        batch = rocksdict.WriteBatch()
        shard.db["put"] = batch["batch"] = USUAL
        shard.db.write(batch)
        with pytest.raises(StateError, match=r"test_values\.Session.*types="):
            shard.db.create_column_family("more")["refused"] = [Session(1)]
        shard.commit(b"one", finished()).result()
        assert same(host.state(host.start(host.attach(), b"one")), {"batch": USUAL, "put": USUAL})

    def test_a_batch_with_another_type_fails_its_commit(self, host):
        shard = host.start(host.attach(), None)
        batch = rocksdict.WriteBatch()
        batch["bytes"] = b"\x06" + pickle.dumps(Path("/"))
        batch["refused"] = [Session(1)]
        shard.begin()
        shard.db.write(batch)
        with pytest.raises(StateError, match=r"cannot store a .*test_values\.Session.*types="):
            shard.commit(b"one", finished())
        assert host.state(host.start(host.attach(), b"opened")) == {}

    def test_no_way_of_reading_runs_a_pickle(self, host, tmp_path):
        shard = host.start(host.attach(), None)
        shard.begin()
        plant_pickle(shard.db, "a", Calls(os.mkdir, str(tmp_path / "ran")))
        shard.commit(b"one", finished()).result()
        shard = host.start(host.attach(), b"one")
        host.undo(shard, b"one")
        db = shard.db
        for read in (
            lambda: db["a"],
            lambda: db.get(["a"]),
            lambda: db.get_entity("a"),
            lambda: list(db.values()),
            lambda: db.snapshot()["a"],
            lambda: db.get_column_family("default")["a"],
        ):
            with pytest.raises(StateError, match=r"posix\.mkdir"):
                read()
        assert not (tmp_path / "ran").exists()

    def test_pickles_of_other_types_are_kept_until_they_are_listed_or_converted(self, host):
        shard = host.start(host.attach(), None)
        shard.begin()
        plant_pickle(shard.db, "own", Session(1))
        plant_pickle(shard.db, "path", Path("/a"))
        shard.commit(b"one", finished()).result()
        with pytest.raises(StateError, match=r"test_values\.Session.*left as it is.*types="):
            host.start(host.attach(), b"one").db["own"]

        host.store = RocksDB(types=[Session])
        shard = host.start(host.attach(), b"one")
        shard.begin()
        trusting = shard.db.get_column_family("default")
        trusting.set_loads(pickle.loads)
        with pytest.raises(StateError, match="PosixPath"):
            shard.db["path"]
        shard.db["path"] = trusting["path"].parts
        shard.commit(b"two", finished()).result()
        found = host.state(host.start(host.attach(), b"two"))
        assert found == {"own": Session(1), "path": ("/", "a")}

    def test_options_in_the_log_never_reach_rocksdb(self, host):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        planted = records.Write("OPTIONS-999999", 0, b"[DBOptions]\nwal_dir=elsewhere\n")
        forged = map(records.encode, [planted, records.Commit("RocksDB", 0, b"one")])
        host.run(host.client.append(host.log().name, b"".join(forged)))
        shard = host.attach()
        shard.promote()
        assert not Path(shard.db.path(), planted.file).exists()
        assert shard.db["a"] == "1"

    def test_histories_with_constant_flushes_and_compactions(self, host):
        host.store = RocksDB(tiny_buffers)
        host.run_history(seed=5, steps=80)


def test_the_writes_in_a_write_ahead_log_are_counted(tmp_path):
    rng = random.Random(0)
    db = rocksdict.Rdict(str(tmp_path))
    [wal] = tmp_path.glob("*.log")
    with wal.open("rb") as file:
        end = 0
        for step in range(600):
            begin, before = end, db.latest_sequence_number()
            # The first write leaves from 0 to 39 bytes of its block, which cuts the next header.
            db[b"k"] = bytes((32768 - begin % 32768 - 28 - step % 40) % 32768)
            batch = rocksdict.WriteBatch()
            for key in range(rng.randrange(1, 4)):
                batch[key] = bytes(rng.choice([0, 10, 40_000]))
            db.write(batch)
            end = os.fstat(file.fileno()).st_size
            assert count_writes(file.fileno(), begin, end) == db.latest_sequence_number() - before
    db.close()


def test_the_pickles_in_a_write_ahead_log_are_found(tmp_path):
    rng = random.Random(0)
    db = rocksdict.Rdict(str(tmp_path))
    db.create_column_family("more")
    [wal] = tmp_path.glob("*.log")
    with wal.open("rb") as file:
        end = 0
        for step in range(200):
            batch, written = rocksdict.WriteBatch(), []
            batch.set_default_column_family(db.get_column_family_handle("default"))
            for key in range(rng.randrange(1, 4)):
                family = rng.choice([None, db.get_column_family_handle("more")])
                batch.delete(key, family)
                batch.delete_range(key, key + 1, family)
                batch.put_entity(key, ["a"], ["b"])
                written.append([step, bytes(rng.choice([0, 200, 40_000]))])
                batch.put(key, written[-1], family)
            db.write(batch)
            begin, end = end, os.fstat(file.fileno()).st_size
            assert list(map(pickle.loads, pickles_in(file.fileno(), begin, end))) == written
    db.close()
