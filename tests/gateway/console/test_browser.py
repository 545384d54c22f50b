import asyncio
import json
import os
import shutil
import subprocess
import sys
import urllib.parse

import pytest

import newsreel
from newsreel import Codec, FragmentSpec, JournalSpec
from newsreel.model.fragment import fragment_path
from newsreel.testing import BrokerProcess
from tests.support.browser import ENTER, TAB, Firefox
from tests.support.site import MARKUP, ODD_NAME, SPELT_OUT

GROUP_ROW = ["browser", "0", "browsed/part=000", "121"]
JOURNALS = "#journals tbody td:first-child"


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with Firefox(tmp_path_factory.mktemp("firefox")) as browser:
        yield browser


@pytest.fixture
async def page(firefox):
    async with firefox.new_page() as page:
        await page.resize(1280, 1400)
        yield page
        assert await page.evaluate("window.broken") is None
        origin = await page.evaluate("location.origin")
        assert page.requests
        assert [url for url in page.requests if not url.startswith(f"{origin}/")] == []
        assert page.errors == []


async def sign_in(page, site, address="", token=None):
    await page.go(f"{site.url}/{address}")
    await page.type("#sign-in input", token or site.secrets.token())
    await page.until("#status", ["Live"].__eq__)


def journal_address(name):
    return f"#/journal?name={urllib.parse.quote(name, safe='')}"


async def test_from_the_cluster_to_a_table_to_a_journal_s_timeline(page, site):
    await sign_in(page, site)
    assert await page.texts("#brokers tbody td:first-child") == ["a", "b", "c"]
    assert await page.texts("#tables tbody td:first-child") == ["late", "odd", "rides", "secret"]

    await page.type("#filter input", "table in (rides, secret)")
    await page.until(JOURNALS, ["rides/part=000", "rides/part=001", "secret/part=000"].__eq__)
    await page.click("#tables a", "rides")
    await page.until(".tile strong", lambda texts: texts[:1] == ["300"])
    await page.click(".tile a", "journals")
    await page.until(JOURNALS, ["rides/part=000", "rides/part=001"].__eq__)
    await page.click("#journals a", "rides/part=000")
    legend = ["Stored 3.7 KiB", "In spool 1.9 KiB", "Pruned 1.9 KiB"]
    await page.until(".legend > span", legend.__eq__)
    assert await page.texts(".title .chip") == ["table=rides", "content-type=application/x-ndjson"]
    kinds = "[...document.querySelectorAll('.strip rect')].map(each => each.classList[0])"
    assert await page.evaluate(kinds) == ["pruned", "stored", "stored", "spool"]

    await page.type("#filter input", "table rides")
    await page.until("#problem", lambda texts: "Cannot read the selector" in "".join(texts))


async def test_a_token_decides_what_shows_and_stays_out_of_urls(page, site):
    await page.go(site.url)
    await page.type("#sign-in input", site.secrets.token(seconds=-60))
    await page.until("#problem", lambda texts: "expired" in "".join(texts))
    token = site.secrets.token("list", "table=secret")
    await page.type("#sign-in input", f" {token} ")
    await page.until(JOURNALS, ["secret/part=000"].__eq__)
    await page.click("#tables a", "secret")
    await page.until("main p", lambda texts: "records are not shown" in "".join(texts))
    await page.evaluate("history.back()")
    await page.click("#journals a", "secret")
    await page.until("main p", lambda texts: "content are not shown" in "".join(texts))
    await page.click("#forget")
    await page.until("#sign-in")
    assert await page.texts("main *") == []
    assert not any(token in url for url in page.requests)


async def test_markup_and_escapes_show_as_text(page, site):
    async def holds_no_markup():
        assert await page.evaluate("document.querySelectorAll('main :is(img, script)').length") == 0

    await sign_in(page, site)
    assert {"kind=%3Cb%3E", "kind=שלום"} <= {*await page.texts(".chip")}
    host = await page.evaluate("document.querySelector('#brokers [title]').title")
    assert host.endswith(SPELT_OUT)
    await page.click("#journals a", ODD_NAME)
    assert await page.until("h1") == [ODD_NAME]
    assert await page.until(".column") == [f"{SPELT_OUT} string"]
    await holds_no_markup()

    await page.go(f"{site.url}/{journal_address('raw/text')}")
    await page.until(".lines div div", [SPELT_OUT].__eq__)
    await holds_no_markup()

    await page.click(".brand")
    await page.click("#failures td a", ODD_NAME)
    assert MARKUP in (await page.until(".whole"))[0]
    await holds_no_markup()
    await page.click(".title a", "neighbours")
    assert await page.until("#records tr[aria-current] .cell") == [SPELT_OUT]
    assert (await page.texts("#records th"))[-1] == SPELT_OUT
    await holds_no_markup()

    await page.click("nav a", "Consumers")
    errors = await page.until("td.error", lambda texts: sum(map(bool, texts)) == 2)
    shard_error, pipeline_error = filter(None, errors)
    assert SPELT_OUT.partition("\\")[0] in shard_error
    assert shard_error.isprintable()
    assert pipeline_error == SPELT_OUT
    await page.until("#pipelines td.steady", ["10 B"].__eq__)
    shown = dict(zip(*[await page.texts(f"#pipelines {tag}") for tag in ("th", "td")], strict=True))
    assert shown.items() >= {
        *{"State": "failed", "Batches": "12", "Rows in": "3,456", "Rows out": "3,400"}.items(),
        *{"Late": "7", "Future": "8", "Bad": "9", "Broken": f"{SPELT_OUT}: 32"}.items(),
        ("Lag, records", "1"),
        ("Watermark (UTC)", "2024-01-01 00:25:00"),
    }
    await holds_no_markup()

    await page.go(f"{site.url}/{journal_address('<img src=x onerror=window.broken=1>')}")
    await page.until("#problem", lambda texts: "<img src=x" in "".join(texts))
    # Even a bug in the console could not turn text into markup.
    attempt = "Promise.resolve().then(() => document.body.innerHTML = '<b>').catch(e => e.name)"
    assert await page.evaluate(attempt) == "TypeError"
    await page.until("body", lambda _: page.errors)
    assert "require-trusted-types-for" in page.errors.pop()


async def test_appends_show_live_and_a_dead_broker_is_noticed(page, tmp_path):
    with BrokerProcess(tmp_path / "broker") as broker, newsreel.connect(broker.url) as client:
        client.apply(JournalSpec("live/text"))
        client.append("live/text", "first\nsplit: Ø".encode()[:-1])
        await page.go(f"{broker.url}/{journal_address('live/text')}")
        await page.until(".lines div div", lambda lines: lines[:1] == ["first"])
        client.append("live/text", "Ø".encode()[1:] + b"\r\n" + b"x" * 3000 + b"\n")
        cut = "See all 2.9 KiB" + "x" * 2000 + "…"
        await page.until(".lines div div", ["first", "split: Ø", cut].__eq__)

        async def flood():
            while True:
                client.append("live/text", b"yyy\n" * 25_000)
                await asyncio.sleep(0.2)

        flooding = asyncio.create_task(flood())
        await page.until(".skipped")
        await page.until(".tile:first-child strong", lambda texts: "KiB/s" in texts[0])
        flooding.cancel()

        broker.kill()
        await page.until("#status", ["Unreachable"].__eq__)
        assert "What you see is from" in (await page.texts("#problem"))[0]
        broker.start()
        await page.until("#status", ["Live"].__eq__)
        assert await page.texts("#problem") == []


async def test_a_long_line_is_cut_short_and_can_be_seen_whole(page, newsreel_broker):
    record, huge = json.dumps({"text": "Ø" * 20_000}, ensure_ascii=False), "0123456789" * 110_000
    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(JournalSpec("long/text"))
        client.append("long/text", f"{record}\nshort\n".encode())
        await page.go(f"{newsreel_broker.url}/{journal_address('long/text')}")
        await page.until(".lines div div", [f"See all 39.1 KiB{record[:2000]}…", "short"].__eq__)
        client.append("long/text", f"{huge}\nlast\n".encode())
    await page.until(".lines a", ["See all 39.1 KiB", "See all 1.0 MiB"].__eq__)
    assert await page.texts(".skipped") == []
    await page.click(".lines a", "39.1")
    assert await page.until(".whole") == [record]
    await page.evaluate("history.back()")
    await page.click(".lines a", "MiB")
    assert await page.until(".whole") == [huge[: 256 << 10]]
    for shown in (huge[: 1 << 20], huge):
        await page.click("button", "Show more")
        await page.until(".whole", [shown].__eq__)


async def test_the_empty_page_s_command_works_and_fresh_data_ends_old_rows(page, tmp_path):
    with BrokerProcess(tmp_path / "broker") as broker:
        await page.go(broker.url)
        [command] = await page.until(".command code")
        path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
        subprocess.run(command, shell=True, check=True, cwd=tmp_path, env={"PATH": path})
        await page.click("#journals a", "rides/")
        await page.until(".lines div div", lambda lines: len(lines) == 2)

        broker.kill()
        await page.until("#status", ["Unreachable"].__eq__)
        shutil.rmtree(tmp_path / "broker")
        broker.start()
        await page.until("#problem", lambda texts: "rides/part=000" in "".join(texts))
        assert await page.texts("main *") == []
        with newsreel.connect(broker.url) as client:
            client.apply(JournalSpec("rides/part=000"))
            client.append("rides/part=000", b"fresh" * 50 + b"\n")
        await page.until(".lines div div", ["fresh" * 50].__eq__)


async def test_a_table_s_records_are_live_and_can_be_paged_searched_and_opened(
    page, newsreel_broker
):
    async def numbers_are(first, last):
        await page.until("#records td a", [str(n) for n in range(first, last - 1, -1)].__eq__)

    big = 2**63 - 200
    with newsreel.connect(newsreel_broker.url) as client:
        client.create_table("browsed", schema={"id": "bigint", "note": "string"}, framing="avro")
        with client.publisher("table=browsed") as publisher:
            for number in range(120):
                publisher.publish({"id": big + number, "note": "long " * 8000 * (number == 60)})
            publisher.flush()
            await page.go(newsreel_broker.url)
            await page.type("#filter input", "browsed")
            await page.until("#tables td", lambda texts: texts[:2] == ["browsed", "120"])
            await page.click("#tables a", "browsed")
            await numbers_are(119, 70)
            publisher.publish({"id": big + 120})
        await numbers_are(120, 71)
        assert (await page.texts("#records .cell"))[:2] == [str(big + 120), "null"]

        await page.evaluate("document.querySelector('#records .scroll').focus()")
        await page.press(TAB)
        assert await page.texts(":focus") == ["120"]
        await page.press(ENTER)
        await page.until("h1", ["Record 120"].__eq__)
        with client.publisher("table=browsed") as publisher:
            publisher.publish({"id": 0})
        await page.evaluate("history.back()")
        await page.until(".tile strong", lambda texts: texts[:1] == ["122"])
        await numbers_are(120, 71)
        await page.click("#records button", "Resume")
        await numbers_are(121, 72)

        with client.subscribe("table=browsed", group="browser") as messages:
            next(messages)
    await page.click(".pager a", "Older")
    await numbers_are(71, 22)
    await page.click(".pager a", "Newer")
    await numbers_are(121, 72)
    await page.resize(1280, 500)
    await page.type("[name=to]", "7")
    await numbers_are(16, 0)
    assert await page.texts("tr[aria-current] a") == ["7"]
    marked = "document.querySelector('tr[aria-current]').getBoundingClientRect()"
    assert 0 < await page.evaluate(f"{marked}.top") < 500
    await page.type("[name=to]", "noon")
    await page.until("#records .alarm", lambda texts: "is not a time" in "".join(texts))
    await page.type("[name=value]", str(big + 60))
    await numbers_are(60, 60)
    assert await page.texts(".progress") == ["Found 1 in 122 records, back to the oldest."]
    await page.click("#records td a")
    assert json.loads((await page.until(".whole"))[0])["value"] == {
        "id": big + 60,
        "note": "long " * 8000,
    }
    await page.evaluate("history.back()")
    await numbers_are(60, 60)
    assert await page.evaluate("document.querySelector('[name=value]').value") == str(big + 60)

    await page.resize(360, 700)
    assert await page.evaluate("document.scrollingElement.scrollWidth") <= 360
    await page.click("nav a", "Consumers")
    await page.until("#groups td", lambda texts: texts[:4] == GROUP_ROW)


async def test_back_returns_to_the_same_place_and_filter(page, newsreel_broker):
    async def place():
        return await page.evaluate("[scrollY, document.querySelector('#filter input').value]")

    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(*(JournalSpec(f"back/{number:02}") for number in range(60)))
    await page.resize(900, 500)
    await page.go(newsreel_broker.url)
    await page.type("#filter input", "back")
    await page.until("#journals .heading span", ["back"].__eq__)
    await page.click(".pager a", "Next")
    await page.until(JOURNALS, lambda names: names[0] == "back/25")
    await page.evaluate("addEventListener('click', () => window.left = scrollY)")
    await page.click("#journals a", "back/45")
    await page.until("h1", ["back/45"].__eq__)
    assert await place() == [0, ""]
    left = await page.evaluate("window.left")
    await page.evaluate("history.back()")
    await page.until(JOURNALS, lambda names: names[:1] == ["back/25"])
    assert await place() == [left, "back"]
    assert left > 500
    assert await page.texts(":focus") == ["back/45"]


async def test_many_journals_and_fragments_make_a_small_page(page, newsreel_broker, tmp_path):
    """More than one page of each, with a hole in the fragments that nothing explains."""
    for begin in (*range(2000), *range(2100, 4500)):
        path = tmp_path / fragment_path("many/000", "", begin, begin + 1, "0" * 40, Codec.NONE)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    mounted = JournalSpec(
        "many/000", flags="O_RDONLY", fragment=FragmentSpec(stores=[tmp_path.as_uri()])
    )
    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(mounted, *(JournalSpec(f"many/{number:03}") for number in range(1, 60)))
    await page.go(f"{newsreel_broker.url}/#/?selector=prefix%3Dmany/")
    await page.click(".pager a", "Last")
    await page.until(JOURNALS, [f"many/{number:03}" for number in range(50, 60)].__eq__)

    await page.go(f"{newsreel_broker.url}/{journal_address('many/000')}")
    await page.until("#timeline .heading span", ["4,400 fragments"].__eq__)
    assert await page.texts(".legend > span") == ["Stored 4.3 KiB", "Lost 100 B"]
    assert await page.evaluate("document.querySelectorAll('main *').length") < 600
    await page.click(".strip .lost")
    await page.until(
        "#fragments tr",
        lambda rows: any(row.split()[:3] == ["lost", "2,000", "2,100"] for row in rows),
    )


async def test_dark_and_light_both_have_contrast(page, site):
    await sign_in(page, site)
    for scheme, dark_page in (("light", False), ("dark", True)):
        await page.evaluate(f"document.documentElement.style.colorScheme = {json.dumps(scheme)}")
        text, ground = await page.evaluate(
            """["color", "backgroundColor"].map(property =>
            getComputedStyle(document.body)[property].match(/\\d+/g).slice(0, 3).map(Number))"""
        )
        light, dark = (text, ground) if dark_page else (ground, text)
        assert min(light) > 200 > 60 > max(dark)
