"""Which queries have the same state. Nothing runs: Spark only analyses them."""

import pytest
from pyspark.sql import functions as f
from pyspark.sql.types import StructType

from newsreel.spark.jvm.frames import empty_frame
from newsreel.spark.jvm.lineage import ORIGIN, lineage_of
from newsreel.spark.sql.catalog import with_views

COLUMNS = "k string, a int, b int, t timestamp, s struct<x:int,y:int>, l array<int>"
JOIN = "FROM one JOIN two ON one.k = two.k"


@pytest.fixture(scope="module")
def table(spark):
    parsed = {}

    def table(name, columns=COLUMNS):
        schema = parsed[columns] = parsed.get(columns) or StructType.fromDDL(columns)
        for column in schema:
            column.metadata = {ORIGIN: [name, column.name]}
        return empty_frame(spark, schema, is_stream=name != "whole")

    return table


@pytest.fixture(scope="module")
def lineage(spark, table):
    def lineage(sql, columns=COLUMNS):
        names = [name for name in ("one", "two", "whole") if name in sql]
        return lineage_of(with_views(spark, sql, names, lambda n: table(n, columns), names))

    return lineage


def total(value="sum(a)", rest=""):
    return f"SELECT k, {value} FROM one {rest} GROUP BY k"


def test_every_change_of_meaning_gives_another_state(lineage):
    queries = [
        *map(total, ["sum(a)", "max(a)", "sum(b)", "sum(a + 1)", "sum(a + 2)", "try_sum(a)"]),
        *map(total, ["sum(a), sum(b)", "sum(b), sum(a)", "sum(s.x)", "sum(s.y)", "2 * sum(a)"]),
        *map(total, ["first(a)", "first(a) IGNORE NULLS", "sum(a) FILTER (WHERE b > 0)"]),
        *map(total, ["sum(int(a / 2) * 1D)", "sum(a / 2 * 1D)", "sum(nullif(a, 1))"]),
        *(total(f"sum(aggregate(l, 0, (x, y) -> {each}))") for each in ("x - y", "y - x")),
        *(total(rest=f"WHERE {each}") for each in ("b > 0", "b > 1", "b BETWEEN 0 AND 1")),
        *(total(rest=f"WHERE a IN (SELECT {each} FROM whole)") for each in "ab"),
        *(total("sum(one.a)", f"{how} JOIN whole USING (k)") for how in ("", "LEFT")),
        total("sum(whole.a)", "JOIN whole USING (k)"),
        *(f"SELECT k, {c} FROM ({total('sum(a) x, sum(b) y')})" for c in ("x", "y", "y, x")),
        *(
            f"SELECT count(*) FROM one GROUP BY window(t, {each})"
            for each in ("'1 hour'", "'2 hours'", "'2 hours', '1 hour'")
        ),
        *(f"SELECT count(*) FROM one GROUP BY session_window(t, '{n} hours')" for n in (1, 2)),
        *(f"SELECT DISTINCT {each} FROM one" for each in ("lower(k)", "upper(k)")),
        *(f"SELECT {each} {JOIN}" for each in ("one.a", "two.a", "one.b", "one.s.x", "one.s.y")),
        *(f"SELECT one.a {JOIN} {each}" for each in ("AND one.a < two.a", "WHERE two.b > 0")),
        *(
            f"SELECT x.a, x.b FROM (SELECT k, {each} FROM one) x JOIN two USING (k)"
            for each in ("a, b", "b, a")
        ),
        *(f"SELECT {each}.a FROM one x JOIN one y ON x.k = y.k" for each in "xy"),
    ]
    seen = {}
    for sql in queries:
        found = lineage(sql)
        assert not found.is_opaque, sql
        assert seen.setdefault(found.state, sql) == sql


def test_names_and_layout_do_not_count(lineage):
    reworded = "WITH c AS (SELECT b AS z, a AS v, k FROM one) SELECT k, SUM(v) n FROM c GROUP BY 1"
    assert lineage(reworded) == lineage(total())
    # Each analysis gives these new ids or seeds.
    value = "sum(aggregate(l, 0, (x, y) -> x + y)), max(nullif(a, 1))"
    rest = "WHERE b BETWEEN 0 AND 9 AND t < now() AND EXISTS (SELECT * FROM whole w WHERE w.a = 1)"
    sql = total(value, f"{rest} AND rand() < 2")
    assert lineage(sql) == lineage(sql)


def test_inputs_may_gain_columns_and_widths_that_the_state_does_not_hold(lineage):
    wider = "new date, " + COLUMNS.replace("a int", "a bigint").replace("<x", "<w:int,x")
    for sql in (
        "SELECT sum(a), avg(a / 2), max(s.x) FROM one LATERAL VIEW explode(l) AS e "
        "WHERE a > 1 GROUP BY e, window(t, '2 hours', '1 hour')",
        f"SELECT one.b {JOIN}",
    ):
        assert lineage(sql, wider) == lineage(sql)
    for sql in (total("max(a)"), total("sum(hash(a))"), f"SELECT one.a {JOIN}"):
        assert lineage(sql, wider) != lineage(sql)


def test_a_query_without_state_has_no_lineage(lineage):
    whole = "(SELECT k, max(a) AS m FROM whole GROUP BY k)"
    assert lineage(f"SELECT m, explode(l) FROM one JOIN {whole} USING (k) WHERE a > 0") is None


def test_a_sample_of_a_whole_table_may_draw_another_seed(lineage):
    sql = total("count(*)", "JOIN whole TABLESAMPLE (50 PERCENT) USING (k)")
    assert lineage(sql) == lineage(sql) != lineage(sql.replace("50", "60"))


def test_filters_count_only_where_they_choose_among_deduplications(table):
    def once(condition):
        return table("one").where(condition).select(f.explode("l")).dropDuplicates(["col"])

    low, high = once("a < 0"), once("a > 0")
    assert lineage_of(low) == lineage_of(high) == lineage_of(high.where("col > 0"))
    assert lineage_of(low.union(high)) != lineage_of(high.union(low))


def test_only_the_key_counts_for_deduplication(table):
    def once(key, other, delay="1 hour"):
        rows = table("one").withWatermark("t", delay).select(key.alias("id"), other, "t")
        return lineage_of(rows.dropDuplicatesWithinWatermark(["id"]))

    shout = f.udf(str.upper)
    assert once(f.lower("k"), "a") == once(f.lower("k"), shout("k"), "2 hours")
    assert once(f.lower("k"), "a") != once(f.upper("k"), "a")
    assert once(shout("k"), "a").is_opaque
    # A pickle has paths and line numbers, so the caller judges the code.
    first = f.udf(lambda text: text)
    second = f.udf(lambda text: text)
    assert once(first("k"), "a") == once(second("k"), "a")
