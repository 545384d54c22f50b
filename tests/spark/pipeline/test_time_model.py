"""Every row takes effect or is set aside, as a plain model says. Times are in minutes."""

import collections
import dataclasses
import datetime
import json
import os
import random
from collections.abc import Callable

import pytest

from tests.spark.support import alter_table, make_table, read_table

START = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
DELAY = 5
FAR = 75 * 365 * 24 * 60
WATERMARK = f"watermark: {{t: {DELAY}m}}"
Row = collections.namedtuple("Row", "id k t ok")


@dataclasses.dataclass
class Shape:
    """`result` is that of the rows which take effect. A row is late by its `deadline`."""

    table: str
    result: Callable
    deadline: Callable = lambda t: t
    is_rejected: Callable = lambda row: not row.ok
    is_broken: Callable = lambda row: False


def windows(size, slide):
    def counts(rows):
        starts = (
            (start, row.k)
            for row in rows
            for start in range(row.t // slide * slide, row.t - size, -slide)
        )
        return [(*group, count) for group, count in collections.Counter(starts).items()]

    return counts, lambda t: min(start for start, *_ in counts([Row(0, 0, t, 1)])) + size


def sessions(rows):
    found = []
    for row in sorted(rows, key=lambda row: (row.k, row.t)):
        if not found or found[-1][1] != row.k or row.t > found[-1][3] + 3:
            found.append([row.t, row.k, 0, 0])
        found[-1][2:] = found[-1][2] + 1, row.t
    return [tuple(each[:3]) for each in found]


def distinct(rows):
    return list({(row.k, row.t) for row in rows})


def each_id(rows):
    return [(row.id,) for row in rows]


def pairs(rows):
    def matches(a):
        return [b.id for b in rows if b.id % 2 and b.k == a.k and a.t <= b.t <= a.t + 4]

    return [(a.id, b) for a in rows if a.id % 2 == 0 for b in matches(a) or [None]]


def counted(rows, group, more=WATERMARK):
    start = group.partition("(")[0] + ".start"
    return f'{{sql: "SELECT {start}, k, count(*) n FROM {rows} GROUP BY {group}, k", {more}}}'


FINAL = f"emit: final, {WATERMARK}"
STEPS = """
from pyspark.sql import functions as f

def chained(@):
    good = @.withWatermark("t", "5 minutes").dropDuplicates(["id", "t"]).where("ok")
    counts = good.groupBy(f.window("t", "2 minutes"), "k").count()
    sums = counts.groupBy(f.window("window", "10 minutes"), "k").agg(f.sum("count"))
    return sums.select("window.start", "k", "sum(count)").toDF("start", "k", "n")

def enriched(@, @oks):
    once = @.dropDuplicates(["id", "t"]).withColumnRenamed("ok", "fine")
    odd = @oks.selectExpr("1 AS rest")
    matched = once.join(@oks, (once.fine == @oks.ok) | (once.id % 2 == 1))
    return matched.join(odd, (once.id % 2 == odd.rest) & ~once.fine, "anti").select("id")
"""
SHAPES = {
    # The filter names the time, so Spark alone would not apply it before the watermark.
    "sliding": Shape(
        counted("@ WHERE ok OR t < '2000'", "window(t, '10 minutes', '4 minutes')"), *windows(10, 4)
    ),
    "once": Shape(
        f'{{sql: "SELECT k, t FROM @ WHERE ok", deduplicate: [k, t], {WATERMARK}, '
        "expect: {known: {check: k != 3, otherwise: drop}}}",
        distinct,
        is_broken=lambda row: row.k == 3,
    ),
    "tumbling": Shape(
        counted("@ JOIN @oks USING (ok)", "window(t, '10 minutes')", f"from: '@', {FINAL}"),
        *windows(10, 10),
    ),
    "clause": Shape(
        counted(
            f"(SELECT * FROM @ WATERMARK t DELAY OF INTERVAL {DELAY} MINUTES) "
            "WHERE ok IN (SELECT ok FROM @oks)",
            "window(t, '10 minutes', '5 minutes')",
            "from: '@', emit: final, dead_letters: '@clause_dead_letters'",
        ),
        *windows(10, 5),
    ),
    "sessions": Shape(counted("@ WHERE ok", "session_window(t, '3 minutes')", FINAL), sessions),
    "joined": Shape(
        '{sql: "WITH e AS (SELECT * FROM @ WHERE ok) SELECT a.id, b.id other FROM e a '
        "LEFT JOIN e b ON a.k = b.k AND b.id % 2 = 1 "
        "AND b.t BETWEEN a.t AND a.t + INTERVAL 4 MINUTES "
        f'WHERE a.id % 2 = 0", {WATERMARK}}}',
        pairs,
    ),
    "chained": Shape("{python: 'steps.py:chained', emit: final}", windows(10, 10)[0]),
    # In these two a whole table rejects rows only after the step that keeps state.
    "enriched": Shape(f"{{python: 'steps.py:enriched', from: '@', {WATERMARK}}}", each_id),
    "looked_up": Shape(
        '{sql: "SELECT id FROM (SELECT id, t, ok, count(*) n FROM @ GROUP BY ALL) e '
        "WHERE n > 0 AND ok IN (SELECT ok FROM @oks) "
        f"""AND EXISTS (SELECT 1 FROM @oks o WHERE o.ok = e.ok)", from: '@', {FINAL}}}""",
        each_id,
    ),
    "union": Shape(
        counted(
            "(SELECT k, t FROM @ WHERE ok AND k < 2 "
            "UNION ALL SELECT k, t FROM @ WHERE ok AND k > 1)",
            "window(t, '10 minutes')",
        ),
        *windows(10, 10),
    ),
}


def rounds(chance, count):
    """The rows of each run. The last has one that closes every window, and is in none itself."""
    ids = iter(range(10**6))
    for now in range(30, 30 * count + 1, 30):
        rows = []
        for _ in range(40):
            near, ok = now + chance.randint(-45, 10), chance.random() < 0.8
            odd = chance.choice([None, FAR + now, near if ok else now + 5000])
            t = odd if chance.random() < 0.3 else near
            rows.append(Row(next(ids), chance.randrange(4), t, ok))
        rows.append(Row(next(ids), 3, now + 12, True))
        yield rows + ([Row(next(ids), 0, 1000, True)] if now == 30 * count else [])


def cause(shape, row, watermark):
    if shape.is_broken(row):
        return "it breaks the expectation 'known'"
    if row.t is None:
        return "no time"
    if row.t > FAR:
        return "too far in the future"
    return "too late" if shape.deadline(row.t) <= watermark else None


def text(row):
    t = None if row.t is None else f"{START + datetime.timedelta(minutes=row.t):%FT%TZ}"
    return row._replace(t=t)._asdict()


def plain(value):
    is_time = isinstance(value, datetime.datetime)
    return (value - START) // datetime.timedelta(minutes=1) if is_time else value


def check(run, client, name, tmp_path, shapes, seed, count, limit=None):
    chance = random.Random(seed)
    (tmp_path / "steps.py").write_text(STEPS.replace("@", name))
    columns = {"id": "bigint", "k": "bigint", "t": "timestamp", "ok": "boolean"}
    journals = make_table(client, name, columns, partitions=2)
    client.append(*make_table(client, f"{name}oks", {"ok": "boolean"}), b'{"ok":true}\n')
    more = f", max_bytes_per_trigger: {limit}}}" if limit else "}"
    tables = "\n".join(f'"@{each}": {SHAPES[each].table[:-1]}{more}' for each in shapes)
    kept, aside = collections.defaultdict(list), collections.defaultdict(list)
    for number, rows in enumerate(rounds(chance, count)):
        places = {}
        # The latest go first, so that a batch which ends early would make the rest late.
        for row in sorted(rows, key=lambda row: -(row.t or 0)):
            if limit and number == 0 and len(places) == 10:
                journals = alter_table(client, name, partitions=3)
            journal = chance.choice(journals)
            places[row] = (journal, client.head(journal).offset)
            client.append(journal, json.dumps(text(row)).encode() + b"\n")
        report = run(tables)
        for each, line in zip(shapes, report, strict=False):
            shape = SHAPES[each]
            watermark = max((row.t for row in kept[each]), default=-FAR) - DELAY
            causes = {r: cause(shape, r, watermark) for r in rows if not shape.is_rejected(r)}
            kept[each] += [row for row, why in causes.items() if why is None]
            aside[each] += [(*places[row], why, text(row)) for row, why in causes.items() if why]
            counts = collections.Counter(filter(None, causes.values()))
            late = [counts["too late"]] if number else []
            scans = 2 if each in ("joined", "union") else 1
            rows_in, _, *set_aside = map(int, line.split()[1:])
            assert rows_in == scans * len(rows)
            assert set_aside == [counts.total(), *late, counts["too far in the future"]], each

    for each in shapes:
        letters = [
            (one["journal"], one["offset"], one["reason"].partition(":")[0], one["record"])
            for one in read_table(client, f"{name}{each}_dead_letters")
        ]
        assert [(*one[:3], json.loads(one[3])) for one in sorted(letters)] == sorted(aside[each])
        is_closed = "final" in SHAPES[each].table or each == "joined"
        wanted = SHAPES[each].result([row for row in kept[each] if row.t < 1000 or not is_closed])
        found = [tuple(map(plain, row.values())) for row in read_table(client, f"{name}{each}")]
        assert collections.Counter(found) == collections.Counter(wanted), each


def test_each_row_takes_effect_or_is_set_aside(run, client, name, tmp_path):
    check(run, client, name, tmp_path, ["sliding"], seed=1, count=2)


@pytest.mark.long
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(2, 2 + int(os.environ.get("TIME_SEEDS", 1))))
def test_so_it_is_for_every_shape_wherever_batches_end(run, client, name, tmp_path, shape, seed):
    limit = 1500 if ([*SHAPES].index(shape) + seed) % 4 == 1 else None
    check(run, client, name, tmp_path, [shape], seed, count=2 + seed % 2, limit=limit)
