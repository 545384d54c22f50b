"""A plan tells a store that has no summary from one that fails to say."""

import dataclasses

import pytest

from newsreel.model.errors import StoreError
from newsreel.model.spec import FragmentSpec
from newsreel.spark.source import block_index
from newsreel.store import urls
from newsreel.store.backends import remote
from tests.spark.support import ids, lines, make_table, read_table, store
from tests.support.scripted_http import Reply, ScriptedServer, forward

FILES = 8


@dataclasses.dataclass
class Door:
    """Answers requests for summaries with `replies`, by method, and counts them."""

    port: int
    replies: dict = dataclasses.field(default_factory=dict)
    asked: list = dataclasses.field(default_factory=list)

    def __call__(self, request):
        if "/summaries/" not in request.target:
            return forward(request, self.port)
        self.asked.append((request.method, request.target))
        return self.replies.get(request.method) or forward(request, self.port)

    def files(self, method):
        return len({target for asked, target in self.asked if asked == method})


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


@pytest.fixture
def door(lake, s3, name, monkeypatch):
    policy = remote.RetryPolicy(retries=0, overloaded_seconds=0)
    monkeypatch.setattr(remote, "RETRY_POLICY", policy)
    monkeypatch.setattr(block_index, "_THREADS", 2)
    with ScriptedServer(Door(s3.port)) as server:
        plan = FragmentSpec(stores=[s3.new_url(endpoint=server.endpoint)])
        [journal] = make_table(lake, name, fragment=plan)
        store(lake, journal, *(lines([id]) for id in range(FILES)))
        yield server.script
        lake.delete(journal)


def test_a_throttled_store_fails_the_plan_instead_of_having_every_file_scanned(lake, name, door):
    door.replies = {"PUT": error(503, "SlowDown")}
    assert ids(read_table(lake, name)) == list(range(FILES))
    assert 0 < door.files("PUT") <= 2

    door.replies = {"GET": error(503, "SlowDown")}
    with pytest.raises(StoreError, match="overloaded"):
        read_table(lake, name)

    for absent in (error(403, "InvalidObjectState"), error(403, "AccessDenied")):
        door.replies = {"GET": absent}
        door.asked.clear()
        assert ids(read_table(lake, name)) == list(range(FILES))
        assert door.files("PUT") == FILES


def test_a_driver_without_credentials_does_not_seek_them_for_each_file(
    lake, name, door, monkeypatch, tmp_path
):
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(variable, raising=False)
    for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
    urls._open.cache_clear()
    tried, load = [], block_index.load_summary
    monkeypatch.setattr(
        block_index, "load_summary", lambda *given: tried.append(given) or load(*given)
    )
    assert ids(read_table(lake, name)) == list(range(FILES))
    assert 0 < len(tried) <= 2
    assert door.asked == []
