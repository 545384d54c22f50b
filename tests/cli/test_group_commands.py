import json
import urllib.request


def test_groups_are_read_listed_rewound_and_deleted(cli, client, unique):
    client.create_table(unique)
    with client.publisher(f"table={unique}") as publisher:
        for id in range(3):
            publisher.publish({"id": id})
    read = ("tables", "read", unique, "--group", unique)
    assert cli(*read).split() == ['{"id":0}', '{"id":1}', '{"id":2}']
    assert cli(*read) == ""
    assert [unique, "0", "1", "0", "0s"] in map(str.split, cli("groups", "list").splitlines())

    journal = f"{unique}/part=000"
    assert cli("groups", "rewind", unique, "--to", "1h").split()[2:] == [journal, "0"]
    assert cli("groups", "list", unique).split()[5:9] == [journal, "-", "0", "3"]
    listed = json.loads(cli("groups", "list", unique, "-o", "jsonl"))
    assert (listed["lag_records"], listed["lag_seconds"] > 0) == (3, True)
    with urllib.request.urlopen(f"{client.url}/debug/metrics") as page:
        assert f'newsreel_group_lag_records{{group="{unique}"}} 3.0' in page.read().decode()

    assert "not a time" in cli.fails("groups", "rewind", unique, "--to", "start", status=2)
    cli("groups", "delete", unique)
    assert "there is no group" in cli.fails("groups", "delete", unique)
