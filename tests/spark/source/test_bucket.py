"""Reading when the store is a bucket."""

import urllib.error
import urllib.request

from newsreel.spark.source import block_index
from newsreel.spark.workers.connections import client_for
from newsreel.testing import wait_until
from tests.spark.support import batch_reader, ids, lines, make_table, run_tasks


def stored_table(lake, name, values):
    [journal] = make_table(lake, name)
    lake.append(journal, lines(values))
    lake.flush(journal)
    return journal


def test_tasks_need_neither_credentials_nor_a_broker_for_stored_files(lake, name, monkeypatch):
    stored_table(lake, name, [1, 2])
    reader = batch_reader(lake, name)
    tasks = reader.partitions()
    monkeypatch.delattr("newsreel.store.fragments.open_store")
    monkeypatch.setattr(client_for(lake.url), "read", None)
    assert ids(run_tasks(reader, tasks)) == [1, 2]
    assert "Signature" in tasks[0].steps[0].fragments[0].url
    assert "Signature" not in repr(tasks)


def test_an_expired_url_falls_back_and_is_not_shown(lake, name, monkeypatch, caplog):
    def has_expired():
        try:
            urllib.request.urlopen(tasks[0].steps[0].fragments[0].url).close()
        except urllib.error.HTTPError as refusal:
            refusal.close()
            return True
        return False

    monkeypatch.setattr(block_index, "SIGNED_SECONDS", 1)
    stored_table(lake, name, [1, 2])
    reader = batch_reader(lake, name)
    tasks = reader.partitions()
    wait_until(has_expired)
    assert ids(run_tasks(reader, tasks)) == [1, 2]
    assert "through a broker" in caplog.text
    assert "X-Amz" not in caplog.text
