"""`journals append` and `read` go by the names that a table's columns have today."""

import json
import subprocess
import sys

import pytest

from newsreel.tables.making import ensure_table
from tests.support.bucket_fixtures import command, local, name

__all__ = ["command", "local", "name"]


@pytest.fixture
def append(command, local, name, tmp_path):
    def run(text, *flags, fails=False):
        (file := tmp_path / "input").write_text(text)
        arguments = ("-l", f"table={name}", file, *flags)
        return command(local.url, "journals", "append", *arguments, fails=fails).err

    return run


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_records_go_by_todays_names(append, local, name, framing):
    ensure_table(local, name, {"city": "string", "n": "int"}, content_type=framing, key="n")
    append('{"city":"Oslo","n":1}\n')
    local.alter_table(name, rename={"n": "id"}, drop=("city",), add={"city": "double"})
    append('{"city":2.5,"id":2}\n', "--transaction")
    append("3,3.5\n", "--format", "csv", "--key", "id")
    assert "no column 'n'" in append('{"n":4}\n', fails=True)
    for text, kind in [('{"city":9007199254740993}', "jsonl"), ("5,9007199254740993", "csv")]:
        assert "would round the integer" in append(text, "--format", kind, fails=True)
    selection = ["-l", f"table={name}", "--records", "--broker", local.url]
    printed = subprocess.check_output(
        [sys.executable, "-m", "newsreel", "journals", "read", *selection]
    )
    rows = [{"city": None} | json.loads(line) for line in printed.splitlines()]
    assert rows == [{"id": 1, "city": None}, {"id": 2, "city": 2.5}, {"id": 3, "city": 3.5}]
