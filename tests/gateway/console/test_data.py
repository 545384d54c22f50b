import asyncio
import base64
import contextlib
import json
import random
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request

import newsreel
from newsreel import JournalSpec
from newsreel.broker.server.activity import Led
from newsreel.gateway.console import pages, tail
from newsreel.gateway.console.heads import Heads, rates_since
from newsreel.model.errors import UnavailableError
from newsreel.testing import wait_until
from tests.support.site import RIDE, get

PAGES = (
    "overview?",
    "lag?",
    "failures?",
    "groups?",
    "rows?",
    "table?name=secret",
    "records?name=secret",
    "record?name=secret/part=000&number=0",
    *(f"{page}?name=secret/part=000" for page in ("journal", "fragments", "tail", "line")),
)


def test_one_broker_knows_the_heads_that_all_of_them_lead(site):
    def heads():
        return {row["name"]: row["head"] for row in site.data("overview")["journals"]}

    open_journals = [one for one in site.client.journals() if not one.name.startswith("recovery/")]
    assert len({one.route[0] for one in open_journals}) > 1
    expected = {one.name: site.client.head(one.name).offset for one in open_journals}
    wait_until(lambda: expected.items() <= heads().items())


def test_rates_are_growth_over_time_but_not_a_reset_or_an_old_average():
    def at(**heads):
        return {name: Led(name, head, 0, "") for name, head in heads.items()}

    earlier = Heads(10.0, at(busy=100, reset=5, down=None, stale=50))
    now = at(busy=700, reset=2 << 40, down=9, stale=40, new=999)
    assert rates_since(earlier, 12.0, now) == {"busy": 300.0}
    assert rates_since(earlier, 600.0, now) is None


@pytest.mark.parametrize("page", PAGES)
def test_data_needs_a_good_token(site, page):
    for token in ("", site.secrets.token(seconds=-60), site.secrets.forged_token()):
        assert site.get(f"/~console/api/{page}", token)[0] == 401
    assert site.get(f"/~console/api/{page}", site.secrets.token("append"))[0] == 403
    assert site.get(f"/~console/api/{page}")[0] == 200


@pytest.mark.parametrize("page", PAGES)
def test_a_narrow_token_sees_nothing_beyond_its_selector(site, page):
    status, body = site.get(f"/~console/api/{page}", site.secrets.token("all", "table=rides"))
    if "name=" in page:
        assert (status, "pin" in body) == (404, False)
    else:
        assert status == 200
        assert not any(word in body for word in ("secret", "late", "Counts", "odd"))


def test_a_narrow_token_s_totals_count_only_its_journals(site):
    def with_its_head():
        seen = site.data("overview", token, selector="table")
        # A page does not wait long for the primary's answer.
        return seen if seen["totals"]["written"] else None

    token = site.secrets.token("list,read", "table=secret")
    seen = wait_until(with_its_head)
    assert (seen["totals"]["journals"], seen["totals"]["written"]) == (1, 13)
    assert sum(broker["replicas"] for broker in seen["brokers"]) == 3


def test_a_token_that_only_lists_sees_no_offsets_or_content(site):
    token = site.secrets.token("list")
    assert {row["head"] for row in site.data("overview", token)["journals"]} == {None}
    assert site.data("journal", token, name="secret/part=000")["row"]["head"] is None
    assert site.get("/~console/api/tail?name=secret/part=000", token)[0] == 403
    assert site.data("lag", token)["pipelines"] == []
    assert site.data("table", name="secret")["rows"] == 1
    assert site.data("table", token, name="secret")["rows"] is None
    assert {rows for _, rows in site.data("rows", token)} == {None}
    for page in ("records?name=secret", "record?name=secret/part=000&number=0", "groups"):
        assert site.get(f"/~console/api/{page}", token)[0] == 403


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("api/overview?selector=a+b", 400, "cannot read the selector"),
        ("api/overview?order=size", 400, "Choose from name"),
        ("api/overview?page=-1", 400, "whole number"),
        ("api/tail?name=raw/text&from=99999999999999999999", 400, "whole number"),
        ("api/journal", 400, "journal name"),
        ("api/journal?name=raw/test", 404, "Did you mean 'raw/text'"),
        ("../pages.py", 404, "no such file"),
        ("%2e%2e/pages.py", 404, "no such file"),
    ],
)
def test_a_bad_request_is_told_why(site, path, status, says):
    answer = site.get(f"/~console/{path}")
    assert (answer[0], says in answer[1]) == (status, True), answer


def tail_of(broker, name, offset=None):
    query = "" if offset is None else f"&from={offset}"
    page = json.loads(get(f"{broker.url}/~console/api/tail?name={name}{query}")[1])
    return [(one["begin"], one["end"], base64.b64decode(one["start"])) for one in page["lines"]]


def test_the_tail_skips_what_is_too_old_or_pruned(newsreel_broker):
    name = "console/tail"
    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(JournalSpec(name))
        assert tail_of(newsreel_broker, name) == []
        head = client.append(name, RIDE * 5000).end
        begins = range(head - tail.MAX_LINES * len(RIDE), head, len(RIDE))
        newest = [(begin, begin + len(RIDE), RIDE[:-1]) for begin in begins]
        assert tail_of(newsreel_broker, name) == tail_of(newsreel_broker, name, 1) == newest
        assert tail_of(newsreel_broker, name, head - 3) == [(head - 3, head, RIDE[-3:-1])]
        assert tail_of(newsreel_broker, name, head + 99) == []
        client.flush(name)
        client.prune(name, end=head)
        client.append(name, b"new")
        assert tail_of(newsreel_broker, name) == [(head, head + 3, b"new")]


def test_the_tail_has_the_start_of_each_line_however_long(newsreel_broker):
    chance, name, expected = random.Random(1), "console/long", []
    sizes = [
        tail.TAIL_BYTES + 9,
        *(chance.choice([0, 1, 40_000, 65_535, 70_000]) for _ in range(30)),
    ]
    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(JournalSpec(name))
        for size in sizes:
            line = chance.randbytes(size).replace(b"\n", b" ")
            commit = client.append(name, line + b"\n")
            expected.append((commit.begin, commit.end, line[: tail.START_BYTES]))
            assert tail_of(newsreel_broker, name, commit.begin) == expected[-1:]
    assert tail_of(newsreel_broker, name) == expected


@pytest.mark.parametrize(
    ("wanted", "journals"),
    [
        ("rides", ["rides/part=000", "rides/part=001"]),
        ("SECR", ["secret/part=000"]),
        ("rides/part=001", ["rides/part=001"]),
        ("kind", ["raw/text"]),
        ("nothing", []),
    ],
)
def test_the_filter_takes_part_of_a_name_as_well_as_a_selector(site, wanted, journals):
    token = site.secrets.token("list", "name:prefix=ri,name:prefix=secret/,name=raw/text")
    assert [
        row["name"] for row in site.data("overview", token, selector=wanted)["journals"]
    ] == journals
    assert site.data("overview", token, selector="late")["journals"] == []


def test_tables_show_as_their_records_have_them(newsreel_broker):
    def page(path):
        return json.loads(get(f"{newsreel_broker.url}/~console/api/{path}")[1])

    with newsreel.connect(newsreel_broker.url) as client:
        client.create_table("shown", schema={"id": "int"}, key="id")
        client.alter_table("shown", rename={"id": "number"}, partitions=2)
        seen = page("overview?selector=table%3Dshown,key-column%3Dnumber")
        assert [(one["name"], one["journals"]) for one in seen["tables"]] == [("shown", 2)]
        assert page("journal?name=shown/part%3D000")["schema"] == [["number", "int"]]
        client.delete_table("shown")
        assert page("overview?selector=table%3Dshown")["tables"] == []


async def test_requests_are_bounded_in_number_and_in_time(monkeypatch):
    monkeypatch.setattr(pages, "_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(pages, "MAX_REQUESTS", 1)
    doors = SimpleNamespace(enter=lambda *_: contextlib.nullcontext())
    console = pages.Console(SimpleNamespace(context=None), doors, "")

    async def refusal():
        with pytest.raises(UnavailableError) as caught:
            await console._answer(lambda *_: asyncio.Future(), 0, make_mocked_request("GET", "/"))
        return str(caught.value)

    first, second = await asyncio.gather(refusal(), refusal())
    assert "no answer came" in first
    assert "answering 1 requests" in second
    assert "no answer came" in await refusal()
