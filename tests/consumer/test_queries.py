import http.client
import urllib.parse
from typing import Literal

import pytest

import newsreel
from newsreel.consumer import QueryError, query
from newsreel.consumer.runtime.tenure import Tenure
from newsreel.formats.keys.mapping import partition_of
from newsreel.testing import BrokerProcess, ConsumerProcess, wait_until
from newsreel.testing.consumer import ask
from newsreel.testing.security import Secrets
from tests.consumer.apps import Count, keys
from tests.consumer.conftest import Setup, shards_of
from tests.consumer.stores import Tally, store  # noqa: F401


class Asked(Count):
    @query("/echo/{text}")
    def echo(self, shard, text, limit=3, order: Literal["up", "down"] = "up"):
        return [text, limit, order]

    @query("/echo/fixed")
    def fixed(self, shard):
        return "fixed"

    @query("/rows")
    def rows(self, shard):
        return shard.db.execute("SELECT * FROM counts")

    @query("/sum")
    def sum(self, shard, body: list[int]):
        return sum(body)

    @query("/misbehave/{how}")
    def misbehave(self, shard, how):
        return {
            "write": lambda: shard.db.execute("DELETE FROM counts"),
            "publish": lambda: shard.publish(self.out, {}),
            "timer": lambda: shard.set_timer("t", 0),
            "return": object,
        }[how]()


def refusal(ask, *arguments, **parameters):
    with pytest.raises(QueryError) as caught:
        ask(*arguments, **parameters)
    return f"{caught.value.status} {caught.value}"


def test_requests_are_routed_by_key_or_shard_and_can_wait_for_a_write(setup):
    journals = setup.table(partitions=3).journal_names
    app = setup.run(Count)
    names = ["a", "b", "c", "d/é f", "100%"]
    app.publish(setup.source, keys(*names), key="key")
    for name in names:
        assert app.query(f"/counts/{urllib.parse.quote(name, safe='')}") == 1
        assert name in app.query("/counts", key=name)
    everywhere = app.query("/counts", shard="*")
    assert sorted(name for counts in everywhere.values() for name in counts) == sorted(names)
    assert app.query("/counts", shard=setup.shard) == everywhere[setup.shard]
    assert refusal(app.query, "/counts").startswith(f"400 {setup.name} has 3 shards. Choose")
    assert "404 there is no shard 'nope'" in refusal(app.query, "/counts", shard="nope")

    journal = journals[partition_of("a", journals)]
    for n in range(2, 30):
        end = setup.client.append(journal, b'{"key":"a"}\n').end
        after = "head" if n % 2 else [f"{journal}:{end}", "not/its/source:99"]
        assert app.query("/counts/a", after=after) == n
    assert "504" in refusal(app.query, "/counts/a", after=f"{journal}:{end + 1}", timeout="50ms")


def test_a_key_finds_its_shard_when_the_source_is_a_table_of_latest_rows(setup):
    setup.table(3, {"key": "bigint"}, labels={"latest-per": "key"})
    app = setup.run(Count)
    app.publish(setup.source, keys(*range(10)))
    for key in map(str, range(10)):
        assert app.query("/counts", key=key)[key] == 1


def test_a_primary_at_a_wrong_address_is_named_and_no_stranger_answers_for_it(setup, monkeypatch):
    setup.table()
    stranger = setup.run(Count, name=f"{setup.name}-stranger")
    stranger.catch_up()
    with monkeypatch.context() as patch:
        patch.setattr("newsreel.server.consumer._address", lambda *_: (stranger.url, True))
        primary = setup.run(Count)
    wait_until(lambda: [shard.state for shard in shards_of(primary)] == ["running"])
    other = setup.run(Count)

    def is_named():
        refused = refusal(other.query, "/counts", after=[], timeout="300ms")
        return f"at {stranger.url}: this process runs another application. If it is" in refused

    wait_until(is_named)


def test_parameters_are_converted_and_mistakes_are_named(setup):
    app = setup.run(Asked)
    app.publish(setup.source, keys("a"))
    assert app.query("/echo/007", limit="5", order="down") == ["007", 5, "down"]
    assert app.query("/echo/fixed") == "fixed"
    assert app.query("/sum", [1, 2]) == 3
    for arguments, parameters, expected in [
        (["/counts/zz"], {}, "404 zz was never seen."),
        (["/nothing"], {}, "404 there is no such query. There are /debug/stat, /counts,"),
        (["/sum"], {}, "405 use POST"),
        (["/sum", ["x"]], {}, "400 cannot use the 'body'"),
        (["/sum", [1] * 400_000], {}, "413"),
        (["/echo/x"], {"limit": "many"}, "400 cannot use the 'limit'"),
        (["/echo/x"], {"limt": 1}, "400 /echo/{text} has no parameter 'limt'. Did you mean"),
        (["/echo/x"], {"limit": [1, 2]}, "400 the parameter 'limit' is repeated"),
        (["/echo/x"], {"after": "soon"}, "400 after='soon'"),
        (["/echo/x"], {"timeout": "never"}, "400 'never' is not a duration"),
        (["/misbehave/write"], {}, "500 a query wrote to the database"),
        (["/misbehave/publish"], {}, "500 the query misbehave raised a shard can publish only"),
        (["/misbehave/timer"], {}, "500 the query misbehave raised a query cannot change"),
        (["/misbehave/return"], {}, "500 the query misbehave raised the record cannot be"),
    ]:
        assert refusal(app.query, *arguments, **parameters).startswith(expected)
    app.publish(setup.source, keys("a"))
    assert app.query("/rows") == [["a", 2]]

    for headers in ({"Host": "evil.example"}, {"Origin": "http://evil.example"}):
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(app.url).netloc)
        connection.request("GET", "/rows", headers=headers)
        assert connection.getresponse().status == 403
        connection.close()


def test_every_query_needs_a_token_for_its_shard_also_when_passed_on(tmp_path):
    secrets = Secrets(tmp_path / "secrets")
    with (
        BrokerProcess(tmp_path / "broker", secrets=secrets) as broker,
        newsreel.connect(broker.url, credentials=secrets.credentials()) as client,
    ):
        setup = Setup(client, None)
        setup.table(partitions=2)
        options = {"broker": broker.url, "secrets": secrets, "env": {"APP": setup.name}}
        options["args"] = ["--lease=1h"]
        one, two = (
            ConsumerProcess("tests.consumer.apps:Served", tmp_path / id, **options) for id in "ab"
        )
        with one.start(wait=False), two:
            one.wait_ready()
            wait_until(lambda: len(set(one.query("/pid", shard="*").values())) == 2)

            def pid(process, token, shard=setup.shard):
                return ask(process.url, "/pid", None, {"shard": shard}, secrets.credentials(token))

            narrow = secrets.token("read", f"id={setup.shard}")
            assert pid(one, narrow) == pid(two, narrow)
            for process in (one, two):
                assert list(pid(process, narrow, "*")) == [setup.shard]
                assert refusal(pid, process, narrow, setup.shard[:-1] + "1").startswith("404")
                assert refusal(pid, process, secrets.token("list,append")).startswith("403")
                for token in ("", secrets.forged_token(), secrets.token(seconds=-60)):
                    assert refusal(pid, process, token).startswith("401")


def test_with_no_word_of_its_lease_a_primary_proves_itself_in_any_store(setup, store, monkeypatch):  # noqa: F811
    async def unknown(_):
        return 0

    monkeypatch.setattr(Tenure, "lease", unknown)
    app = setup.run(Tally, store=store)
    for n in (1, 2):
        app.publish(setup.source, [{"id": n, "timers": 1}])
        assert app.query("/state") == {"n": n, "timers": n}
    app.restart()
    assert app.output(setup.out) == [{"id": 1, "n": 1}, {"id": 2, "n": 2}]
