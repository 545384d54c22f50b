import json

from newsreel.tables.making import ensure_table
from tests.support.bucket_fixtures import command, local, name

__all__ = ["command", "local", "name"]


def test_a_json_key_goes_where_a_publisher_puts_it(command, local, name, tmp_path):
    rows = [{"k": key} for key in [*"abcdef", 7, 1.5, 1e23, True, None, [1, "a"], {"a": 1}]]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ensure_table(local, name, {"k": "json"}, partitions=5, key="k")
    command(local.url, "ingest", file, "--table", name)
    with local.publisher(f"table={name}") as publisher:
        for row in rows:
            publisher.publish(row)
    with local.subscribe(f"table={name}", follow=False) as subscription:
        found = [(repr(message.value["k"]), message.journal) for message in subscription]
    assert (len(found), len(set(found))) == (2 * len(rows), len(rows))
