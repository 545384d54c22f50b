"""A column of a file goes to the same column of the table in every file."""

import random

import pytest

from newsreel.ingest.types.names import Naming, Placed, Source
from newsreel.model.errors import InvalidInputError


def names(naming, header, **bound):
    sources = [Source(place, label) for place, label in enumerate(header.split(","), 1)]
    return ",".join(naming.names(sources, {int(at[1:]): name for at, name in bound.items()}))


def after(*headers, columns=()):
    naming = Naming(columns, reserved="_uuid")
    for header in headers:
        names(naming, header)
    return naming


def unlabelled(columns):
    """As release 0.1.0 leaves a table."""
    columns = columns.split(",")
    header = tuple(Placed(place, None, name) for place, name in enumerate(columns, 1))
    return Naming(columns, [header], reserved="_uuid")


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("a,A,a,a_2", [], "a,A_3,a_4,a_2"),
        (",column_1, ", [], "column_1_2,column_1,column_3"),
        (" Price (€) ,two\r\nlines,`a.b`", [], "Price (€),two lines,`a.b`"),
        ("_uuid", [], "_uuid_2"),
        ("_newsreel", [], "_newsreel_2"),
        ("NAME,e\u0301", ["name", "é"], "name,é"),
        ("ID,id", ["id", "ID_2"], "ID_2,id"),
        ("x,x", ["x", "x_2"], "x,x_2"),
        ("Address", ["address", "address_2"], "address"),
    ],
)
def test_the_first_file(header, columns, expected):
    assert names(after(columns=columns), header) == expected


@pytest.mark.parametrize(
    ("earlier", "header", "expected"),
    [
        (["Name,name"], "name", "name_2"),
        (["Name,name"], "name,Name", "name_2,Name"),
        (["Name,name"], "name_2,name", "name_2_2,name_2"),
        (["Name,name", "name_2,name"], "name_2", "name_2_2"),
        (["Name,name_2"], "name,Name", "name_3,Name"),
        (["Name"], "NAME", "Name"),
        (["a,a "], "a ,a", "a_2,a"),
        (["é,e\u0301"], "e\u0301", "é_2"),
        (["_uuid,_uuid_2"], "_uuid", "_uuid_3"),
        (["_uuid"], "_uuid_2,_uuid", "_uuid_2_2,_uuid_2"),
        (["id,x,x"], "x,x,id", "x,x_2,id"),
        (["a,,b"], ",a,b", "column_2,a,b"),
        (["a,"], "a,,", "a,column_2,column_3"),
        (["a,column_2"], "a,", "a,column_2_2"),
    ],
)
def test_a_later_file(earlier, header, expected):
    assert names(after(*earlier), header) == expected


@pytest.mark.parametrize(
    ("naming", "header", "flags"),
    [
        (after("Name,name"), "NAME", ["NAME=Name", "NAME=name_2"]),
        (after("Name,name"), "Name,name_2", ["name_2=name_2", "name_2=NEW"]),
        (after("Name", "name"), "Name,name", ["name=Name", "name=NEW"]),
        (after("Name"), "NAME,name", ["NAME=Name"]),
        (after("x,x"), "x", ["x=x", "x=x_2"]),
        (after("x"), "x,x", ["'#1=x'"]),
        (after(columns=["x"]), "x,x", ["'#1=x'"]),
        (after("a,,"), ",a", ["'#1=column_2'", "'#1=column_3'"]),
        (after("_uuid"), "_uuid_2", ["_uuid_2=_uuid_2"]),
        (unlabelled("id,Name,name_2"), "name", ["name=Name", "name=name_2"]),
        (unlabelled("Name,name_2"), "name,Name", ["name=name_2", "name=NEW"]),
    ],
)
def test_two_readings_are_refused_with_the_flag_for_each(naming, header, flags):
    with pytest.raises(InvalidInputError) as caught:
        names(naming, header)
    assert all(f"--rename {flag}" in str(caught.value) for flag in flags)


def test_a_header_of_the_first_release_is_known_by_the_names_that_it_got():
    naming = unlabelled("Name,name_2,column_3,x,x_2")
    assert names(naming, "Name,name,,x,x,new") == "Name,name_2,column_3,x,x_2,new"
    assert names(naming, "name") == "name_2"
    assert names(unlabelled("id,x_2"), "id,x") == "id,x"
    assert names(unlabelled("address,address_2"), "address_2,address") == "address_2,address"


@pytest.mark.parametrize("seed", range(200))
def test_labels_keep_their_columns_and_never_share_one_in_a_file(seed):
    rng, naming, went = random.Random(seed), after(), {}
    labels = [
        "name",
        "Name",
        "NAME",
        "name ",
        "name_2",
        "Name_2",
        "name_3",
        "_uuid",
        "_uuid_2",
        "b",
    ]
    for _ in range(8):
        header = rng.sample(labels, rng.randrange(1, 6))
        try:
            chosen = names(naming, ",".join(header)).split(",")
        except InvalidInputError as error:
            assert "--rename" in str(error)  # noqa: PT017
            continue
        assert len({name.lower() for name in chosen} - {"_uuid"}) == len(header)
        for label, name in zip(header, chosen, strict=True):
            assert went.setdefault(label, name) == name
    for name in went.values():
        assert len({one.strip().lower() for one in went if went[one] == name}) == 1


def test_runs_and_formats_agree(table):
    table.load("Name,name\nA,a\n", "1.csv")
    table.load('{"name":"b","Name":"B"}\n', "2.jsonl")
    table.load("name\nc\n", "3.csv")
    assert "--rename name_2=name_2" in str(table.refuse("name_2\nd\n", "4.csv"))
    table.load("name_2\nd\n", "4.csv", rename={"name_2": "name_2"})
    table.client.alter_table(table.name, rename={"name_2": "small"})
    table.load("name,Name\ne,E\n", "5.csv")
    with table.client.subscribe(f"table={table.name}", follow=False) as messages:
        rows = [(one.value.get("Name"), one.value.get("small")) for one in messages]
    assert rows == [("A", "a"), ("B", "b"), (None, "c"), (None, "d"), ("E", "e")]


def test_the_files_of_a_run_agree_in_any_order(table):
    table.ingest(table.write("name\na\n", "1.csv"), table.write("Name,name\nB,b\n", "2.csv"))
    assert table.column("name_2") == ["a", "b"]


def test_a_choice_is_remembered(table):
    table.load("id,x,x\n1,a,b\n", "1.csv", rename={"id": "number", "#3": "y"})
    table.load("x,x,id\nc,d,2\n", "2.csv")
    assert table.rows() == [{"number": 1, "x": "a", "y": "b"}, {"number": 2, "x": "c", "y": "d"}]
    with pytest.raises(InvalidInputError, match="no file has that column"):
        table.load("id\n3\n", "3.csv", rename={"idd": "number"})
