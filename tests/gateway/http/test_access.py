"""Tokens, origins and a real browser."""

import functools
import http.server
import re
import threading
import types

import pytest

import newsreel
from newsreel.gateway.port.security import Security
from newsreel.testing import BrokerProcess, Secrets, eventually
from tests.gateway.http.caller import EVENTS, Caller
from tests.support.browser import Firefox
from tests.system.docs.pages import ROOT

# Notes all that an EventSource hears in a list, and gives that.
LISTEN = """(url) => {
    const source = new EventSource(url), heard = [];
    for (const name of ["start", "message", "end", "error"])
        source.addEventListener(name, ({data}) => data && heard.push([name, JSON.parse(data)]));
    return {heard, source};
}"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """A web server of another origin."""
    folder = tmp_path_factory.mktemp("pages")
    (folder / "index.html").write_text("<!doctype html><title>Blank</title>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield types.SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, pages):
    folder = tmp_path_factory.mktemp("guarded")
    secrets = Secrets(folder, tls=False)
    args = [f"--allow-origin=https://other.test,{pages.url}/"]
    with BrokerProcess(folder / "broker", secrets=secrets, args=args) as broker:
        with newsreel.connect(broker.url, credentials=secrets.credentials()) as client:
            for name in ("rides", "walks"):
                client.create_table(name, key="id", partitions=2)
        yield broker


def caller(broker, table="rides", can="all", selector="", **token):
    bearer = broker.secrets.token(can, selector, **token)
    return Caller(broker.url, table, {"Authorization": f"Bearer {bearer}"})


def test_a_token_reaches_only_its_tables_and_only_in_its_ways(guarded):
    writer, once = caller(guarded, can="list,append", selector="prefix=rides/"), "Idempotency-Key"
    reader = caller(guarded, can="list,read", selector="prefix=rides/")
    rows = [{"id": n} for n in range(4)]
    assert writer.add(rows, {once: "a"}) == writer.add(rows, {once: "a"}) == len(reader.rows()) == 4
    assert writer.get().status == reader.post(rows, {once: "a"}).status == 403
    stranger = caller(guarded, selector="prefix=walks/")
    assert stranger.get().status == stranger.post(rows, {once: "a"}).status == 404
    nobody = Caller(guarded.url, "rides")
    assert nobody.get().status == nobody.post(rows).status == 401


def test_a_token_in_a_url_must_be_good_for_little(guarded):
    table, token = Caller(guarded.url, "rides"), guarded.secrets.token
    good = token("list,read", "prefix=rides/")
    assert table.get(EVENTS, token=good, follow="false").status == 200
    assert table.get(token=good).status == table.post({}, token=good).status == 400
    for wide in (
        token("list,read,append", "prefix=rides/"),
        token("list,read"),
        token("list,read", "prefix=rides/", seconds=7200),
    ):
        assert table.get(EVENTS, token=wide).status == 403
    assert good not in guarded.output()


def test_a_stream_ends_with_its_token_and_resumes_with_another(guarded):
    with caller(guarded, seconds=2).events(since="head") as events:
        start, error = events
    assert (error.name, error.id, error.data["status"]) == ("error", None, 401)
    caller(guarded).add({"id": "meanwhile"})
    with caller(guarded).events(start.id) as events:
        assert [next(events).data for _ in range(2)][1] == {"id": "meanwhile"}


def test_only_named_origins_get_in_and_only_to_tables(guarded, make, pages):
    table, allowed = caller(guarded), "Access-Control-Allow-Origin"
    assert table.get({"Origin": "https://other.test"}).headers[allowed] == "https://other.test"
    assert table.post("wrong", {"Origin": pages.url}).headers[allowed] == pages.url
    plain = make()
    for one, headers in [
        (table, {"Origin": "https://other.test.example"}),
        (table, {"Origin": "null"}),
        (plain, {"Origin": pages.url}),
        (plain, {"Host": "rebound.test"}),
    ]:
        for answer in (one.get(headers), one.post({}, headers), one.call("OPTIONS", None, headers)):
            assert (answer.json["status"], answer.headers[allowed]) == (403, None)
    assert plain.rows() == []
    connection = http.client.HTTPConnection(guarded.url.removeprefix("http://"))
    connection.request("GET", "/rides/part=000", None, table.headers | {"Origin": pages.url})
    assert connection.getresponse().status == 403
    connection.close()


def test_any_origin_needs_keys_that_are_in_force(tmp_path):
    for wrong in ("any", "*", "null", "app.example.com", "https://app.example.com/page"):
        with pytest.raises(newsreel.InvalidInputError, match="--allow-origin"):
            Security(allow_origins=(wrong,))
    key = Secrets(tmp_path, tls=False).key
    assert Security(auth_keys=key, allow_origins=("any",)).allows_origin("https://a.test")
    assert not Security(auth_keys=f"{key},AA==", allow_origins=("any",)).allows_origin(
        "https://a.b"
    )
    assert Security(allow_origins=("HTTPS://A.test:443/",)).allows_origin("https://a.test")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with Firefox(tmp_path_factory.mktemp("firefox")) as browser:
        yield browser


@pytest.mark.long
async def test_the_manual_s_page_gets_each_row_once_through_a_restart(firefox, pages, tmp_path):
    [example] = re.findall(r"(?s)```html\n(.*?)```", (ROOT / "docs/reference/http.md").read_text())
    with BrokerProcess(tmp_path / "broker", args=[f"--allow-origin={pages.url}"]) as broker:
        with newsreel.connect(broker.url) as client:
            client.create_table("rides", key="station", partitions=3)
        table = Caller(broker.url, "rides")
        table.add({"station": "harbour"})
        (pages.folder / "rides.html").write_text(
            example.replace("http://localhost:8080", broker.url)
        )
        async with firefox.new_page() as page:
            await page.go(f"{pages.url}/rides.html")
            await page.until("li", ["harbour", "museum"].__eq__)
            broker.kill()
            await page.until("li", lambda _: any("did not succeed" in one for one in page.errors))
            broker.start()
            later = [f"stop {n}" for n in range(5)]
            table.add([{"station": name} for name in later])
            shown = await page.until("li", lambda texts: set(later) <= set(texts))
            assert sorted(shown) == ["harbour", "museum", *later]

            # One of the broker's own origin needs no help.
            await page.go(broker.url)
            await page.evaluate(f"void (window.own = ({LISTEN})('/~tables/rides?last=0'))")
            await eventually(lambda: page.evaluate("own.heard.length"))
            broker.kill()
            broker.start()
            table.add([{"station": name} for name in later])
            stations = "own.heard.flatMap(([_, data]) => data.station ?? [])"
            await eventually(lambda: page.evaluate(f"{stations}.length >= 5"))
            assert sorted(await page.evaluate(stations)) == later


async def test_an_event_source_stops_when_no_more_can_come(firefox, pages, guarded, make):
    caller(guarded, "walks").add({"id": 1})
    url = f"{guarded.url}/~tables/walks?token="
    plain = make()
    plain.add({"id": "private"})
    async with firefox.new_page() as page:
        await page.go(pages.url)
        token = functools.partial(guarded.secrets.token, "list,read", "prefix=walks/")
        urls = [f"{url}{token()}&follow=false", url, f"{plain.url}/~tables/{plain.table}"]
        await page.evaluate(f"void (window.all = {urls}.map({LISTEN}))")
        is_closed = "all.every(one => one.source.readyState == EventSource.CLOSED)"
        await eventually(lambda: page.evaluate(is_closed))
        heard = await page.evaluate("all.map(one => one.heard.map(([name]) => name))")
        assert heard == [["start", "message", "end"], [], []]
        assert [url for url in urls if any(f"{url}. " in one for one in page.errors)] == urls[2:]
