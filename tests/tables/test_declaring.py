"""Files that say what tables are to be."""

import pytest
from msgspec.structs import replace

from newsreel import InvalidInputError
from newsreel.client.blocking import inner
from newsreel.tables.declaring import apply_tables, format_table, parse_tables


@pytest.fixture
def apply(client, name):
    def apply(text, **options):
        declared = parse_tables(text.replace("@", name).encode(), "t.yaml")
        return list(inner(client).call(apply_tables, declared, **options).values())

    return apply


def test_tables_are_made_and_extended(client, name, apply):
    first = "- {name: @, key: a, schema: {a: int, b: int}}\n- name: @_too"
    assert apply(first, dry_run=True) == ["created"] * 2
    assert not client.journals(f"table={name}")
    assert apply(first) == ["created"] * 2
    made = client.table(name)
    second = "name: @\npartitions: 2\nretention: 1h\nschema: {c: date, b: long, a: int}"
    outcome = ["added c, widened b, grown to 2 partitions, retention set to 1h0m0s"]
    assert (apply(second, dry_run=True), client.table(name)) == (outcome, made)
    assert apply(second) == outcome
    assert apply(second) == apply("name: @") == ["unchanged"]
    table = client.table(name)
    assert [*table.schema.items()] == [("a", "int"), ("b", "bigint"), ("c", "date")]
    assert table.key == "a"
    journals = client.journals(f"table={name}")
    assert [one.spec.fragment.retention for one in journals] == [3600] * 2
    apply("name: @\nretention: 0")
    assert client.table(name).retention == 0


def test_what_is_shown_applies_back_and_makes_a_twin(client, name, apply):
    odd = ["no", "007", "a: b", " #", "~", "null", "<<", "é\n\u202e"]
    schema = dict.fromkeys(odd, "struct<`x y`:decimal(5,2)>") | {"1.10": "int"}
    table = client.create_table(name, schema=schema, key="1.10", framing="csv", retention=90)
    assert apply(format_table(table)) == ["unchanged"]
    apply(format_table(replace(table, name=f"{name}_twin")))
    twin = client.table(f"{name}_twin")
    assert replace(twin, name=name, id=table.id, journals=table.journals) == table


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("schema: {a: int}", "t.yaml:3: .*'b', which is missing.*tables alter"),
        ("schema: {a: int, B: bigint}", "'b', which is missing"),
        ("schema: {a: int, b: int}", "cannot change from bigint to int"),
        ("schema: {a: int, b: bigit}", "t.yaml:4: schema.b: .*Did you mean 'bigint'"),
        ("schema: [a, b]", "t.yaml:4: schema: expected"),
        ("key: b", "has the key 'a'"),
        ("framing: csv", "cannot change"),
        ("framing: jsonll", "t.yaml:4: framing:"),
        ("partitions: 1", "cannot shrink"),
        ("partitions: many", "t.yaml:4: partitions: expected a whole number"),
        ("retention: 30", "t.yaml:4: retention:"),
        ("colums: {}", "t.yaml:4: colums: unknown key"),
        ("---\nname: @", "t.yaml:3 names"),
        ("---\nkey: a", "needs a `name`"),
    ],
)
def test_a_file_with_a_fault_changes_no_table(client, name, apply, text, complaint):
    made = client.create_table(name, schema={"a": "int", "b": "bigint"}, key="a", partitions=2)
    with pytest.raises(InvalidInputError, match=complaint):
        apply(f"name: @_first\n---\nname: @\n{text}")
    assert client.table(name) == made
    assert not client.journals(f"table={name}_first")
