"""The tests that every consumer store passes."""

import threading
from concurrent.futures import Future

import pytest

from newsreel.consumer.state import StateError
from newsreel.consumer.state.base import finished
from newsreel.testing.store_host import SECONDS, StoreHost, StoreMap


class StoreContract(StoreMap):
    """Subclass it to run these tests on a store of your own. It needs the pytest plugin.

        class TestMine(StoreContract):
            @pytest.fixture
            def store(self): return Mine()
            def prepare(self, db): ...
            def put(self, db, key, value): ...
            def items(self, db): ...

    Those four are all that a subclass may rely on: the tests and their fixture `host` may change.
    """

    def test_state_and_checkpoint_recover_on_an_empty_disk(self, host: StoreHost) -> None:
        shard = host.start(host.attach(), None)
        assert host.state(shard) == {}
        host.commit(shard, b"one", a="1", b="2")
        host.commit(shard, b"\x00\xff two", a=None, c="\N{SNOWMAN}'")
        host.close(shard)
        recovered = host.start(host.attach(), b"\x00\xff two")
        assert host.state(recovered) == {"b": "2", "c": "\N{SNOWMAN}'"}

    def test_an_open_transaction_is_lost_whole(self, host: StoreHost) -> None:
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        host.write(shard, a="2", b="2")
        assert self.items(shard.db) == {"a": "2", "b": "2"}
        host.close(shard)
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    def test_a_rollback_undoes_only_its_own_transaction(self, host: StoreHost) -> None:
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        durable = shard.commit(b"one", finished())
        host.write(shard, a="2", b="2")
        durable.result(SECONDS)
        host.undo(shard, b"one")
        assert host.state(shard) == {"a": "1"}
        host.commit(shard, b"two", c="3")
        assert host.state(host.start(host.attach(), b"two")) == {"a": "1", "c": "3"}

    def test_what_open_writes_is_part_of_the_next_commit(self, host: StoreHost) -> None:
        shard = host.attach()
        shard.promote()
        self.prepare(shard.db)
        self.put(shard.db, "first", "1")
        host.commit(shard, b"one")
        host.write(shard, undone="1")
        shard.rollback()
        self.put(shard.db, "second", "1")
        host.commit(shard, b"two")
        host.write(shard, undone="1")
        shard.rollback()
        self.put(shard.db, "never committed", "1")
        host.close(shard)
        assert host.state(host.start(host.attach(), b"two")) == {"first": "1", "second": "1"}

    @pytest.mark.parametrize("times", [1, 2])
    def test_open_may_run_again_with_nothing_to_undo(self, host: StoreHost, times: int) -> None:
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", a="1")
        for _ in range(times):
            assert self.items(shard.db) == {"a": "1"}
            shard.rollback()
        self.put(shard.db, "b", "1")
        host.commit(shard, b"two")
        assert host.state(host.start(host.attach(), b"two")) == {"a": "1", "b": "1"}

    def test_a_commit_waits_for_its_output(self, host: StoreHost) -> None:
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        output: Future[None] = Future()
        threading.Timer(0.2, output.set_result, [None]).start()
        shard.commit(b"one", output).result(SECONDS)
        assert output.done()
        assert host.state(host.start(host.attach(), b"one")) == {"a": "1"}

    def test_a_commit_whose_output_failed_is_not_kept(self, host: StoreHost) -> None:
        shard = host.start(host.attach(), None)
        host.write(shard, a="1")
        output: Future[None] = Future()
        output.set_exception(LookupError("no output"))
        with pytest.raises(LookupError):
            shard.commit(b"one", output).result(SECONDS)
        host.close(shard)
        assert host.state(host.start(host.attach(), b"opened")) == {}

    @pytest.mark.parametrize("halfway", [False, True])
    def test_an_old_primary_commits_nothing(self, host: StoreHost, halfway: bool) -> None:
        old = host.start(host.attach(), None)
        host.commit(old, b"one", a="1")
        if halfway:
            host.write(old, a="old")
        new = host.start(host.attach(), b"one")
        host.commit(new, b"two", a="new")
        with pytest.raises(StateError):  # noqa: PT012
            if not halfway:
                host.write(old, a="old")
            old.commit(b"old", finished()).result(SECONDS)
        assert host.state(host.start(host.attach(), b"two")) == {"a": "new"}

    def test_a_standby_takes_over_with_all_that_was_committed(self, host: StoreHost) -> None:
        standby = host.attach()
        standby.stand_by().result(SECONDS)
        shard = host.start(host.attach(), None)
        for number in range(20):
            host.commit(shard, b"%d" % number, **{f"k{number % 7}": str(number)})
        expected = host.state(shard)
        host.write(shard, k0="never")
        assert host.state(host.start(standby, b"19")) == expected

    def test_shards_have_checkpoints_and_fences_of_their_own(self, host: StoreHost) -> None:
        one = host.start(host.attach("one"), None)
        other = host.start(host.attach("one/other"), None)
        host.commit(one, b"one")
        host.commit(other, b"other")
        assert host.attach("one").promote() == b"one"

    def test_it_closes_in_any_state_and_leaves_no_files(self, host: StoreHost) -> None:
        standby = host.attach()
        standby.stand_by()
        interrupted = host.attach()
        interrupted.interrupt()
        for shard in (host.attach(), standby, interrupted, host.start(host.attach(), None)):
            host.close(shard)
        assert not list(host.shard_folders.glob("*"))

    @pytest.mark.parametrize("seed", range(2))
    def test_random_histories_match_a_model(self, host: StoreHost, seed: int) -> None:
        host.run_history(seed, steps=50)
