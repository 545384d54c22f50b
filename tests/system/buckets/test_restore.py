"""Clusters that start from another's bucket."""

import json
import shutil

import pytest

import newsreel
from newsreel import GapError, JournalSpec, NotAllowedError
from newsreel.client.blocking import inner
from newsreel.model.spec_yaml import format_specs, parse_specs
from newsreel.store import notes
from newsreel.testing import BrokerProcess, Cluster, wait_until
from tests.support.journals import refusal
from tests.support.scripted_http import ScriptedServer, forward
from tests.system.buckets.history import read, write


def restore(command, url, *options):
    printed = command(url, "journals", "restore", *options, "-o", "json")
    return [tuple(json.loads(line).values()) for line in printed.out.splitlines()]


def test_after_a_clean_stop_appends_go_on_at_the_old_head(s3, serve, command, verify):
    store = s3.new_url()
    empty = JournalSpec("empty", {"table": "t"}, schema={"b": "int", "a": "string"}, sync=True)
    with serve(store) as old:
        with newsreel.connect(old.url) as client:
            client.apply(empty, JournalSpec("deleted"))
            client.delete("deleted")
            content = write(client, "rides", 2)
            client.prune("rides", end=1000)
            client.append("rides", b"tail", set_registers={"owner": "ann"})
        assert old.terminate() == 0
    shutil.rmtree(old.data)
    assert verify(store, "rides") == [("pruned", 0, 1000)]
    with serve(store) as new, newsreel.connect(new.url) as client:
        expected = [("empty", "restored", 0), ("rides", "restored", 2004)]
        assert restore(command, new.url, "--dry-run") == expected
        assert client.journals() == []
        assert restore(command, new.url) == expected
        assert client.journal("empty").spec == empty
        assert client.head("rides") == newsreel.Head(2004, {"owner": "ann"})
        assert client.append("rides", b"more", check_registers={"owner": "ann"}).begin == 2004
        assert read(client, "rides") == content[1000:] + b"tailmore"
        assert [outcome for _, outcome, _ in restore(command, new.url)] == ["exists"] * 2


def test_one_journals_broken_store_costs_the_others_no_head(s3, serve, command, tmp_path):
    store, blocked = s3.new_url(), tmp_path / "file"
    blocked.write_text("no folder can be made here")
    elsewhere = newsreel.FragmentSpec(stores=[(blocked / "store").as_uri()])
    with serve(store) as old:
        with newsreel.connect(old.url) as client:
            client.apply(JournalSpec("broken", fragment=elsewhere))
            wait_until(lambda: "Cannot note journals" in old.output(), what="the failure")
            content = write(client, "rides", 2)
        assert old.terminate() == 0
    with serve(store) as new:
        assert restore(command, new.url, "-l", "name=rides") == [
            ("rides", "restored", len(content))
        ]


@pytest.mark.parametrize("stopped_before", [False, True])
def test_after_a_crash_no_offset_is_reused(s3, serve, command, verify, stopped_before):
    store = s3.new_url()
    with serve(store) as old:
        with newsreel.connect(old.url) as client:
            content = write(client, "rides", 2)
        with newsreel.connect(store) as bucket:
            wait_until(lambda: bucket.journals(), what="the journal's note")
        if stopped_before:
            assert old.terminate() == 0
            old.start()
        with newsreel.connect(old.url) as client:
            last = client.append("rides", b"never stored")
        old.kill()
    with serve(store) as new, newsreel.connect(new.url) as client:
        [(_, outcome, head)] = restore(command, new.url)
        assert outcome == "reset"
        with pytest.raises(newsreel.RegisterMismatchError, match="was reset"):
            client.append("rides", b"zombie", check_registers="!owner")
        assert client.append("rides", b"again").begin == head >= last.end
        with pytest.raises(GapError, match=f"2000 to {head} .* are lost"):
            read(client, "rides")
        assert read(client, "rides", skip_gaps=True) == content + b"again"
        assert verify(new.url, "rides", fails=True)[0] == ("lost", 2000, head)


def test_a_mount_follows_and_never_writes(client, s3, s3_broker, name, tmp_path, command, verify):
    content = write(client, name, 3, refresh_interval=1, retention="1000h")
    with newsreel.connect(s3_broker.bucket) as bucket:
        wait_until(lambda: bucket.journals(f"name={name}"), what="the journal's note")
    with (
        ScriptedServer(lambda request: forward(request, s3.port)) as door,
        BrokerProcess(tmp_path / "far", env=s3.environment) as far,
    ):
        store = s3_broker.bucket.replace(s3.endpoint, door.endpoint)
        options = (store, "--read-only", "-l", f"name={name}")
        assert restore(command, far.url, *options) == [(name, "mounted", 3000)]
        with newsreel.connect(far.url) as mounted:
            assert read(mounted, name) == content
            chunks = mounted.read(name, 3000, follow=True)
            client.append(name, b"news")
            client.flush(name)
            assert next(chunks).data == b"news"
            chunks.close()
            client.prune(name, end=1000)
            wait_until(lambda: mounted.journal(name).first == 1000, what="the pruning to show")
            assert verify(far.url, name) == [("pruned", 0, 1000)]
            assert "store-failing" not in command(far.url, "journals", "list").out
            with pytest.raises(NotAllowedError):
                mounted.append(name, b"x")
            with pytest.raises(NotAllowedError):
                mounted.prune(name, end=3000)
            mounted.reset_head(name)
            mounted.suspend(name, force=True)
            mounted.delete(name)
        assert far.terminate() == 0
    assert door.requests
    assert [request.target for request in door.requests if request.method != "GET"] == []
    assert read(client, name) == content[1000:] + b"news"


@pytest.fixture
def left_behind(tmp_path):
    """The folder of a cluster that stopped cleanly, which its journal names, and the content."""
    store = tmp_path / "lake"
    with BrokerProcess(tmp_path / "old", args=["--store", str(store)]) as old:
        with newsreel.connect(old.url) as client:
            content = write(client, "rides", 2, stores=(store.as_uri(),), retention="1000h")
        assert old.terminate() == 0
    return store, content


def test_a_moved_store_is_restored_with_its_files(left_behind, tmp_path, command):
    store, content = left_behind
    moved = store.rename(tmp_path / "moved")
    (moved / ".newsreel/journals/.DS_Store").write_bytes(b"\0")
    with BrokerProcess(tmp_path / "new") as new, newsreel.connect(new.url) as client:
        assert "--read-only" in command(new.url, "journals", "restore", moved, fails=2).err
        assert client.journals() == []
        assert restore(command, new.url, moved, "--yes") == [("rides", "restored", 2000)]
        assert read(client, "rides") == content


def test_a_mount_spoils_no_note_and_can_be_taken_over(left_behind, tmp_path, command):
    store, content = left_behind
    noted = notes.read_journal_note(store.as_uri(), "rides")
    new = BrokerProcess(tmp_path / "new", args=["--store", str(store)])
    with new:
        assert restore(command, new.url, "--read-only") == [("rides", "mounted", 2000)]
        assert new.terminate() == 0
        assert notes.read_journal_note(store.as_uri(), "rides") == noted
        new.start()
        assert restore(command, new.url) == [("rides", "restored", 2000)]
        with newsreel.connect(new.url) as client:
            assert client.journal("rides").spec == noted.spec
            client.append("rides", b"more")
            assert read(client, "rides") == content + b"more"


def test_a_refused_restore_keeps_the_note(left_behind, tmp_path, command):
    store, _ = left_behind
    noted = notes.read_journal_note(store.as_uri(), "rides")
    with BrokerProcess(tmp_path / "new", args=["--store", str(store)]) as new:
        with newsreel.connect(new.url) as client:
            client.apply(JournalSpec("rides/nested"))
        assert "inside" in command(new.url, "journals", "restore", fails=True).err
        assert new.terminate() == 0
    assert notes.read_journal_note(store.as_uri(), "rides") == noted


def test_a_mount_never_inherits_a_deleted_journal(left_behind, tmp_path, command):
    store, _ = left_behind
    with BrokerProcess(tmp_path / "new") as new, newsreel.connect(new.url) as client:
        write(client, "rides", 1)
        client.delete("rides")
        [(_, outcome, _)] = restore(command, new.url, store, "--read-only")
        assert (outcome, client.journals()) == ("deleted", [])


def test_a_failing_store_keeps_no_note_from_the_clusters_own(tmp_path):
    (tmp_path / "file").touch()
    plans = (newsreel.FragmentSpec(stores=(f"file://{tmp_path}/file/{n}/",)) for n in range(8))
    specs = [JournalSpec(f"rides{n}", fragment=plan) for n, plan in enumerate(plans)]
    with BrokerProcess(tmp_path / "broker") as broker, newsreel.connect(broker.url) as client:
        client.apply(*specs)
        own = broker.store.as_uri()
        wait_until(lambda: len(notes.list_journal_notes(own)) == len(specs), what="the notes")


def test_a_journal_whose_store_fails_keeps_no_other_from_coming_back(local, name, tmp_path):
    store, far = f"{tmp_path.as_uri()}/own/", tmp_path / "far"
    far.symlink_to("far")
    plan = newsreel.FragmentSpec(stores=(f"{far.as_uri()}/",))
    for spec in (JournalSpec(f"{name}-bad", fragment=plan), JournalSpec(f"{name}-good")):
        notes.write_journal_note(store, notes.JournalNote(spec, elsewhere=spec.fragment == plan))
    bad, good = local.restore(store)
    assert (bad.outcome, good.outcome) == ("failed", "reset")
    assert str(far) in bad.problem
    far.unlink()
    assert [one.outcome for one in local.restore(store)] == ["reset", "exists"]


def test_a_newer_note_outlasts_a_keyspace_that_lacks_its_history(left_behind, tmp_path):
    store, _ = left_behind
    [note] = (store / ".newsreel/journals").iterdir()
    newer = json.dumps(json.loads(note.read_text()) | {"version": 99})
    note.write_text(newer)
    with BrokerProcess(tmp_path / "new", args=["--store", str(store)]) as new:
        with newsreel.connect(new.url) as client:
            client.apply(JournalSpec("rides"))
            with pytest.raises(newsreel.NewerFormatError, match="Upgrade"):
                client.restore()
        assert new.terminate() == 0
    assert note.read_text() == newer


def test_a_newer_head_claim_stops_appends_and_is_kept(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker, newsreel.connect(broker.url) as client:
        content = write(client, "rides", 1)
        assert client.suspend("rides", force=True)
        [claim] = (broker.store / ".newsreel/heads").iterdir()
        claim.write_text('{"version":99}')
        with pytest.raises(newsreel.NewerFormatError, match=claim.name):
            client.append("rides", b"more")
        assert read(client, "rides") == content
    assert claim.read_text() == '{"version":99}'


def test_a_bucket_names_the_written_store_first(local, name, newsreel_broker, tmp_path):
    own = f"{tmp_path.as_uri()}/"
    content = write(local, name, 1, stores=(own,))
    with newsreel.connect(newsreel_broker.store.as_uri()) as bucket:
        wait_until(lambda: bucket.journals(f"name={name}"), what="the journal's note")
        assert bucket.journal(name).stores[0] == own
        assert read(bucket, name) == content


def test_a_store_that_holds_no_journals(local, command, tmp_path):
    printed = command(local.url, "journals", "restore", tmp_path, fails=True)
    assert "no record of any journal" in printed.err
    assert "no record" in command(tmp_path.as_uri(), "journals", "verify", fails=True).err


def test_home_keeps_replicas_in_its_zones(tmp_path):
    text = """
    name: rides/
    home: eu-west-1
    children:
      - name: rides/eu
      - {name: rides/us, home: [us, asia], replication: 1}
      - {name: rides/moon, home: moon}
    """
    zones = ("eu-west-1a", "eu-west-1b", "us-east-1a")
    with (
        Cluster(tmp_path, zones=zones, args=["--lease=1h"]) as cluster,
        newsreel.connect(cluster.url) as client,
    ):
        client.apply(*parse_specs(text, "homes.yaml"))
        listed = client.journals()
        again = parse_specs(format_specs(listed), "listed")
        assert [change.spec for change in again] == [journal.spec for journal in listed]

        def holders(name):
            client.append(name, name.encode())
            spools = {one.zone: list(one.data.rglob("*.spool")) for one in cluster.brokers}
            return {
                zone
                for zone, files in spools.items()
                if any(name.encode() * 2 in file.read_bytes() for file in files)
            }

        for name, homes in (("rides/eu", zones[:2]), ("rides/us", zones[2:])):
            client.append(name, name.encode() * 2)
            assert holders(name) == set(homes)
        cause = "no broker is in the home"
        inner(client).thread.run(
            refusal(cluster.url, lambda one: one.append("rides/moon", b"x"), cause)
        )
        client.apply(JournalSpec("rides/eu", home="us"))
        wait_until(lambda: client.journal("rides/eu").route == ("broker-2",), what="the move")
        assert read(client, "rides/eu") == b"rides/eu" * 3
        cause = "fewer than two healthy brokers in its home (us)"
        inner(client).thread.run(
            refusal(cluster.url, lambda one: one.append("rides/eu", b"x"), cause)
        )
