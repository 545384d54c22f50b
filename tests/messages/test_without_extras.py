"""All but Arrow batches and Avro must work without the optional packages."""

import json
import os
import subprocess
import sys

import pytest

OPTIONAL = ("fastavro", "numpy", "pyarrow", "pyspark")
SCHEMA = {"id": "bigint", "day": "date", "tags": "array<string>"}
ROW = {"id": 1, "day": "2024-01-31", "tags": ["a"]}

SCRIPT = """
import ast, asyncio, sys, newsreel
url, selector, value = sys.argv[1], sys.argv[2], ast.literal_eval(sys.argv[3])

with newsreel.connect(url) as client, client.publisher(selector) as publisher:
    publisher.publish(value, key="a")
    with publisher.transaction():
        publisher.publish(value, key="a")
    assert len(list(client.subscribe(selector, follow=False))) == 2

async def main():
    async with newsreel.aio.connect(url) as client, client.publisher(selector) as publisher:
        async with publisher.transaction():
            await publisher.publish(value)
        assert len([m async for m in client.subscribe(selector, follow=False)]) == 3

asyncio.run(main())
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python where importing an optional package fails."""
    for name in OPTIONAL:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")

    def run(*arguments, input=b""):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, *arguments], input=input, env=env, capture_output=True, check=False
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("framing", "schema", "value"),
    [
        ("jsonl", SCHEMA, ROW),
        ("csv", SCHEMA, ROW),
        ("protobuf", SCHEMA, ROW),
        ("jsonl", None, ROW),
        ("csv", None, ["1", "a"]),
        ("protobuf", None, b"\x10\x01"),
    ],
)
def test_records_go_in_and_out(python, client, make_table, framing, schema, value):
    table = make_table(schema, content_type=framing, partitions=2)
    python("-c", SCRIPT, client.url, table.selector, repr(value))
    where = ("-l", table.selector, "--broker", client.url)
    frame = table.framing().encode(value)
    python("-m", "newsreel", "journals", "append", *where, "--format", framing, input=frame)
    lines = python("-m", "newsreel", "journals", "read", *where).splitlines()
    assert list(map(json.loads, lines)) == ["EAE=" if isinstance(value, bytes) else value] * 4
