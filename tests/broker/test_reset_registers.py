"""After a reset the registers are unknown, and whoever they fenced out stays so."""

import types

import pytest

import newsreel
from newsreel import JournalSpec, RegisterMismatchError
from newsreel.ingest import ingest
from newsreel.ingest.load import delivery
from newsreel.model.errors import ConflictError
from newsreel.spark.errors import CheckpointError
from newsreel.spark.sink.commit_log import Batch, CommitLog, Written
from newsreel.testing import BrokerProcess


@pytest.fixture
def site(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker, newsreel.connect(broker.url) as client:

        def reset(*names):
            """Lose the spools of these journals, once all that they held is stored."""
            for other in {journal.name for journal in client.journals()} - {*names}:
                client.suspend(other, force=True)
                client.flush(other)
            for name in names:
                client.append(name, b"")
                client.flush(name)
            broker.kill()
            for file in (broker.data / "spool").rglob("*.*"):
                file.unlink()
            broker.start()
            return [client.reset_head(name) for name in names]

        yield types.SimpleNamespace(client=client, reset=reset)


def test_no_check_passes_until_the_registers_are_set_on_purpose(site):
    client = site.client
    client.apply(JournalSpec("left"), JournalSpec("right"))
    for name in ("left", "right"):
        client.append(name, b"a", check_registers="owner=ann", set_registers={"owner": "bob"})
    head, _ = site.reset("left", "right")
    unknown = client.head("left").registers
    assert unknown == {"newsreel/reset": str(head)}

    client.append("left", b"b")
    client.append("left", b"c", set_registers={"owner": None})
    for check in ("owner=ann", "owner=bob", "!owner", "owner!=bob", "owner notin (bob)"):
        with pytest.raises(RegisterMismatchError, match=f"reset to {head}.* has no check"):
            client.append("left", b"x", check_registers=check, set_registers={"owner": "ann"})
    client.append("left", b"d", check_registers=unknown, set_registers={"owner": "cat"})
    with pytest.raises(RegisterMismatchError, match="Another writer"):
        client.append("left", b"x", check_registers=unknown, set_registers={"owner": "dan"})
    assert client.head("left") == newsreel.Head(head + 3, {"owner": "cat"})

    client.append("right", b"", set_registers={"newsreel/reset": None})
    client.append("right", b"b", check_registers="owner=ann")


def test_a_stalled_ingest_stays_fenced_after_another_has_gone_on(site, tmp_path, monkeypatch):
    client, first, second = site.client, tmp_path / "first.csv", tmp_path / "second.csv"
    first.write_text("n\n1\n")
    second.write_text("n\n2\n")

    def stall(destination, share):
        monkeypatch.undo()
        assert ingest(client, first, "rows").added == 1
        site.reset("rows/part=000")
        assert ingest(client, second, "rows").added == 1
        destination.offer(share)

    monkeypatch.setattr(delivery._Destination, "offer", stall)
    assert ingest(client, first, "rows").added == 0
    rows = client.subscribe("table=rows", follow=False, skip_gaps=True)
    assert [row.value["n"] for row in rows] == [1, 2]


def test_a_sink_remembers_its_last_commit_through_a_reset(site, monkeypatch):
    client = site.client
    client.apply(JournalSpec("sunk"))

    def commit(log, number, tag):
        written = Written("sunk", b"+%b " % tag, b"-%b " % tag)
        return log.commit([written], Batch("query", number))

    zombie = CommitLog(client, "sink")
    zombie.claim()
    assert commit(zombie, 0, b"a")
    with monkeypatch.context() as patch:
        # The driver dies between its commit and the ACKs.
        patch.setattr(CommitLog, "_acknowledge", lambda *_: None)
        assert commit(zombie, 1, b"b")
    site.reset(zombie.journal)

    with pytest.raises(ConflictError):
        commit(zombie, 2, b"c")
    log = CommitLog(client, "sink")
    assert not commit(log, 1, b"d")
    with pytest.raises(CheckpointError, match="batch 1 is committed"):
        commit(log, 0, b"e")
    assert commit(log, 2, b"f")
    assert b"".join(chunk.data for chunk in client.read("sunk")) == b"+a -c +b -d -e +f "
