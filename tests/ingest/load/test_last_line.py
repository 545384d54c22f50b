"""A line that is half written never stays in the table beside its whole form."""

import pytest


def test_a_line_that_turns_out_to_be_cut_refuses_its_file(table):
    table.load("k,n\na,1\nb,2")
    whole = "k,n\na,1\nb,23\nc,4\n"
    for options in ({}, {"repeats": "add"}, {"repeats": "skip"}):
        assert "last line was half written" in str(table.refuse(whole, **options))
    table.load(whole, allow_changed=True)
    table.load(whole + "d,5\n")
    assert table.column("n") == [1, 2, 23, 4, 5]


def test_the_only_row_may_be_cut_and_the_file_moved(table):
    path = table.write("k,n\nb,2")
    table.ingest(path)
    path.rename(table.folder / "other.csv")
    assert "half written" in str(table.refuse("k,n\nb,23\n", "other.csv"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "k,n\nå,1\nb,23\nc,456\n"), ("a.jsonl", '{"n":1}\n{"n":23}\n{"n":456}\n')],
)
def test_a_file_that_a_writer_has_open_is_loaded_up_to_its_last_line_end(
    table, name, text, encoding
):
    with (table.folder / name).open("w", encoding=encoding) as file:
        file.write(text[:8])
        for character in text[8:]:
            file.write(character)
            file.flush()
            table.ingest(file.name)
    assert table.column("n") == [1, 23, 456]


def test_a_line_that_waited_is_loaded_once_its_writer_is_gone(table):
    with (table.folder / "a.csv").open("w") as file:
        file.write("k,n\na,1\nb,2")
        file.flush()
        [warning] = table.ingest(file.name).files[0].warnings
        assert "--last-line load" in warning
        assert table.column("n") == [1]
    table.ingest(file.name)
    assert table.column("n") == [1, 2]


def test_the_flag_decides_where_no_writer_is_seen_or_one_is(table):
    table.load("k,n\na,1\nb,2", last_line="wait")
    assert table.column("n") == [1]
    with (table.folder / "data.csv").open("a") as file:
        file.write("3")
        file.flush()
        table.ingest(file.name, last_line="load")
    assert table.column("n") == [1, 23]


def test_a_file_that_grows_while_it_is_copied_keeps_its_cut_line_for_later(table):
    path = table.write("k,n\na,1\nb,2")

    def grow(step, done, total):
        if step.startswith("Opening"):
            with path.open("a") as file:
                file.write("3\n")

    table.ingest(path, progress=grow)
    table.ingest(path)
    assert table.column("n") == [1, 23]


def test_a_cut_line_that_was_set_aside_is_added_once_it_is_whole(table):
    table.load('{"n":1}\n{"n":2', "a.jsonl", bad_records="skip")
    table.load('{"n":1}\n{"n":23}\n', "a.jsonl")
    assert table.column("n") == [1, 23]


@pytest.mark.parametrize("options", [{}, {"bad_records": "skip"}])
def test_a_row_waits_while_a_quoted_value_of_it_is_open(table, options):
    with (table.folder / "a.csv").open("w") as file:
        file.write("n,a,b\n1,x,y\n")
        for character in '2,"p\n""q""\n","""\nr,"\n3,x,y\n':
            file.write(character)
            file.flush()
            assert not table.ingest(file.name, **options).set_aside
    assert table.column("b") == ["y", '"\nr,', "y"]


def test_a_quote_inside_a_bare_value_holds_nothing_back(table):
    table.load('n,a\n1,5" nails\n2,x\n', last_line="wait")
    assert table.column("n") == [1, 2]
