"""One cluster at a time uses a store."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import newsreel
from newsreel import JournalSpec
from newsreel.model.errors import ConflictError, InvalidInputError, StoreError
from newsreel.store import notes, tenancy
from newsreel.store.notes import ClusterClaim
from newsreel.store.tenancy import Tenancy
from newsreel.store.urls import normalise, open_store
from newsreel.testing import BrokerProcess, Cluster, EtcdProcess, wait_until
from newsreel.testing.process import StartError
from tests.support.scripted_http import Reply, ScriptedServer, forward
from tests.system.buckets.history import read

IN_USE = "is the store of another cluster, which is running"
FIRST, SECOND = ClusterClaim("id", 1, "a"), ClusterClaim("id", 2, "b")


def append(broker, data):
    with newsreel.connect(broker.url) as client:
        client.apply(JournalSpec("rides", replication=1))
        return client.append("rides", data)


def stored_in(name, store):
    return JournalSpec(name, fragment=newsreel.FragmentSpec(stores=[store]))


def was_asked(store):
    return bool(notes.read_cluster_claim(normalise(store)).question)


def test_a_live_cluster_keeps_its_store_and_the_last_to_stop_frees_it(tmp_path):
    with Cluster(tmp_path, brokers=2) as cluster:
        first, last = cluster.brokers
        store = cluster.store
        assert first.terminate() == 0
        assert notes.read_presence(store.as_uri()).running
        with pytest.raises(StartError, match=IN_USE):
            BrokerProcess(tmp_path / "second", store=store).start()
        # Not even one of its own folders may found another.
        first.args = ["--etcd-prefix=/mistyped"]
        with pytest.raises(StartError, match=IN_USE):
            first.start()
        append(last, b"abc")
        assert last.terminate() == 0
        assert not notes.read_presence(store.as_uri()).running

        with BrokerProcess(tmp_path / "second", store=store) as second:
            with newsreel.connect(second.url) as client:
                assert [one.outcome for one in client.restore()] == ["restored"]
            assert second.terminate() == 0
        with pytest.raises(StartError, match="another cluster has taken over"):
            last.start()


def test_a_copy_of_a_folder_cannot_run_beside_it_and_outlives_it_if_paused(tmp_path):
    store = tmp_path / "store"
    with BrokerProcess(tmp_path / "data", store=store) as original:
        original.kill()
        original.start()
        assert not was_asked(store), "a restart in place need not wait"

        def copy():
            shutil.rmtree(tmp_path / "copy", ignore_errors=True)
            shutil.copytree(original.data, tmp_path / "copy")
            return BrokerProcess(tmp_path / "copy")

        def is_found_in_use():
            # A copy that the original has moved on from is refused sooner, as an old one.
            with pytest.raises(StartError) as refused:
                copy().start()
            return IN_USE in str(refused.value)

        wait_until(is_found_in_use, what="the refusal")
        append(original, b"abc")
        original.pause()
        with copy() as winner:
            claim = notes.read_cluster_claim(store.as_uri())
            original.resume()
            assert original.wait() == 1
            assert "another cluster has taken over" in original.output()
            assert notes.read_cluster_claim(store.as_uri()) == claim
            assert append(winner, b"def").begin == 3


def test_another_live_clusters_store_is_mounted_but_not_written(local, tmp_path):
    with BrokerProcess(tmp_path / "data") as other:
        append(other, b"abc")
        store = other.store.as_uri()
        wait_until(lambda: notes.list_journal_notes(store), what="the journal's note")
        with pytest.raises(InvalidInputError, match=IN_USE):
            local.restore(store)
        assert [one.outcome for one in local.restore(store, read_only=True)] == ["mounted"]
        local.delete("rides")
        with pytest.raises(InvalidInputError, match=IN_USE):
            local.apply(stored_in("guest", store))
        assert other.terminate() == 0
        local.apply(stored_in("guest", store))
        assert local.append("guest", b"x").end == 1
        local.delete("guest")


def test_a_journal_with_history_is_not_moved_into_a_live_clusters_store(local, tmp_path):
    local.apply(JournalSpec("mover"))
    local.append("mover", b"abc")
    with BrokerProcess(tmp_path / "data") as other, pytest.raises(InvalidInputError, match=IN_USE):
        local.apply(stored_in("mover", other.store.as_uri()))
    assert not local.journal("mover").spec.fragment.stores
    local.delete("mover")


def test_nothing_is_written_to_a_store_that_a_cluster_took_after_the_spec(tmp_path):
    store = tmp_path / "store"
    with BrokerProcess(tmp_path / "guest") as guest, newsreel.connect(guest.url) as client:
        for name in ("open", "closed"):
            client.apply(stored_in(name, store.as_uri()))
            client.append(name, b"abc")
        client.suspend("closed", force=True)
        with BrokerProcess(tmp_path / "host", store=store) as host:

            def is_noticed():
                try:
                    client.apply(stored_in("probe", store.as_uri()), dry_run=True)
                except InvalidInputError:
                    return True

            wait_until(is_noticed, what="the end of the trust in a vacant store")
            with pytest.raises(InvalidInputError, match=IN_USE):
                client.append("closed", b"def")
            with pytest.raises(newsreel.NewsreelError, match=IN_USE):
                client.flush("open")
            assert not (store / "open").exists()
            assert host.terminate() == 0
        wait_until(lambda: list(store.glob("open/*.gz")), what="the upload")


def test_a_cluster_takes_its_store_back_from_one_that_wrote_no_journal(tmp_path):
    with Cluster(tmp_path, brokers=2) as cluster:
        append(cluster.brokers[0], b"abc")
        for broker in cluster.brokers:
            assert broker.terminate() == 0
        with BrokerProcess(tmp_path / "stray", store=cluster.store) as stray:
            with pytest.raises(StartError, match="has written no journal yet"):
                cluster.brokers[0].start()
            stray.kill()
            cluster.start()
            assert append(cluster.brokers[1], b"def").begin == 3
            with pytest.raises(StartError, match="another cluster has taken over"):
                stray.start()


def test_a_lone_broker_takes_its_store_back_until_a_journal_is_opened(tmp_path):
    store = tmp_path / "store"
    with BrokerProcess(tmp_path / "data", store=store) as real:
        assert real.terminate() == 0
        for name in ("stray", "another"):
            with BrokerProcess(tmp_path / name, store=store) as stray:
                assert stray.terminate() == 0
        assert real.start().terminate() == 0
        with BrokerProcess(tmp_path / "heir", store=store) as heir:
            append(heir, b"abc")
            assert heir.terminate() == 0
            # A stray start does not make the heir's work forgotten.
            with BrokerProcess(tmp_path / "third", store=store) as stray:
                assert stray.terminate() == 0
            with pytest.raises(StartError, match="another cluster has taken over"):
                real.start()
            assert append(heir.start(), b"def").begin == 3


def test_notes_that_a_lifecycle_rule_takes_are_written_again(s3, tmp_path):
    archived = set()

    def answer(request):
        path = request.target.partition("?")[0].rpartition("/")[2]
        if request.method == "PUT":
            archived.discard(path)
        elif path in archived:
            return Reply(403, b"<Error><Code>InvalidObjectState</Code></Error>")
        return forward(request, s3.port)

    def expire():
        for name in ("cluster", "presence"):
            open_store(store).delete(f".newsreel/{name}.json")

    def broker(name):
        return BrokerProcess(tmp_path / name, etcd=etcd.url, args=["--store", store])

    with ScriptedServer(answer) as bucket, EtcdProcess(tmp_path / "etcd") as etcd:
        store = s3.new_url(endpoint=bucket.endpoint)
        with broker("first") as first:
            claim = notes.read_cluster_claim(store)
            archived.update({"cluster.json", "presence.json"})
            wait_until(lambda: "cluster.json" not in archived, what="the claim")
            append(first, b"abc")
            assert first.terminate() == 0
            expire()
            assert first.start().terminate() == 0
            assert notes.read_cluster_claim(store) == claim
        expire()
        with broker("joiner") as joiner, newsreel.connect(joiner.url) as client:
            assert notes.read_cluster_claim(store) == claim
            assert read(client, "rides") == b"abc"


@pytest.fixture
def held(tmp_path, monkeypatch):
    monkeypatch.setattr(tenancy, "_LISTEN_SECONDS", 0.01)
    notes.write_cluster_claim(store := normalise(tmp_path / "store"), FIRST)
    hold = Tenancy(store, FIRST, "here")
    hold.attend()
    return hold


def test_only_a_cluster_that_may_be_running_is_asked(held, monkeypatch):
    assert not tenancy.is_in_use(held.store, "here")
    assert not was_asked(held.store)
    monkeypatch.setattr(tenancy, "ANSWER_SECONDS", 0.05)
    assert not tenancy.is_in_use(held.store, "elsewhere")
    assert was_asked(held.store)

    notes.write_cluster_claim(held.store, FIRST)
    held.leave()
    assert not tenancy.is_in_use(held.store)
    assert not was_asked(held.store)


def test_a_live_cluster_shows_though_its_claim_has_just_expired(held):
    open_store(held.store).delete(notes.CLUSTER_PATH)
    found = []
    asking = threading.Thread(target=lambda: found.append(tenancy.is_in_use(held.store)))
    asking.start()
    wait_until(lambda: held.attend() or found)
    asking.join()
    assert found == [True]


def test_a_broker_that_was_silent_looks_before_it_uses_the_store(held, monkeypatch):
    Tenancy(held.store, SECOND, "").attend()
    monkeypatch.setattr(tenancy, "_TRUST_SECONDS", 0)
    with pytest.raises(StoreError, match="has taken over"):
        held.guard()

    # Nor does the loser take the store back when the winner's claim expires.
    open_store(held.store).delete(notes.CLUSTER_PATH)
    with pytest.raises(ConflictError):
        Tenancy(held.store, FIRST, "").confirm()


def test_a_dead_clusters_store_is_asked_once_and_its_return_is_noticed(held, monkeypatch):
    monkeypatch.setattr(tenancy, "_TRUST_SECONDS", 0)
    monkeypatch.setattr(tenancy, "ANSWER_SECONDS", 0.05)
    guest = Tenancy("file:///own/", ClusterClaim("guest", 1, "c"), "")
    guest.require_vacant(held.store)
    asked = notes.read_cluster_claim(held.store)
    guest.require_vacant(held.store)
    assert notes.read_cluster_claim(held.store) == asked

    held.attend()
    monkeypatch.setattr(tenancy, "ANSWER_SECONDS", 30)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(guest.require_vacant, held.store)
        wait_until(lambda: held.attend() or asking.done())
    assert IN_USE in str(asking.exception())


def test_a_late_question_does_not_undo_that_a_cluster_has_begun(held):
    unused = ClusterClaim("id", 2, "b", last_writer=FIRST)
    heir = Tenancy(held.store, unused, "")
    assert heir.confirm() == unused
    heir.begin()
    notes.write_cluster_claim(held.store, unused)
    heir.leave()
    assert held.take_back() is None


def test_the_claim_is_not_written_where_a_mount_has_gone(held, tmp_path):
    (tmp_path / "store").rename(tmp_path / "unmounted")
    (tmp_path / "store").mkdir()
    for call in (held.guard, held.attend, held.leave):
        with pytest.raises(StoreError, match="Mount the store again"):
            call()
    assert not any((tmp_path / "store").iterdir())
