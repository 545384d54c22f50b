import json
import re
import shlex

import pytest

from newsreel.model.units import parse_duration
from tests.support.site import ROOT, get
from tests.system.ops import compose


def test_the_image_is_built_from_files_that_exist_and_are_not_ignored():
    copies = re.findall(r"(?m)^COPY (?!--from)(.*)", (ROOT / "Dockerfile").read_text())
    sources = {source for line in copies for source in shlex.split(line)[:-1]}
    assert sources == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / source).exists() for source in sources)


def test_brokers_have_time_to_drain_and_publish_only_on_loopback(tmp_path):
    services = compose.services(tmp_path)
    published = [port for one in services.values() for port in one.get("ports", ())]
    assert [port["host_ip"] for port in published] == ["127.0.0.1"] * 3
    for zone in "abc":
        broker = services[f"broker-{zone}"]
        drain = parse_duration(broker["environment"]["NEWSREEL_DRAIN_TIMEOUT"])
        assert parse_duration(broker["stop_grace_period"]) >= drain + 5


@pytest.mark.long
def test_its_commands_make_a_guarded_cluster_that_stores_in_s3(tmp_path):
    with compose.up(tmp_path, compose.WITHOUT_SPARK) as containers:
        client = containers["client"]
        token = client.output_of("newsreel", "tokens", "create", "--everything").strip()
        client.output_of("newsreel", "journals", "apply", input=b"name: notes/today")
        client.output_of("newsreel", "journals", "append", "notes/today", input=b"hello\n")

        overview = client.outside("http://broker-b:8080/~console/api/overview")
        assert get(overview)[0] == 401
        seen = json.loads(get(overview, token)[1])
        assert sorted(seen["journals"][0]["route"]) == ["broker-a", "broker-b", "broker-c"]
        assert [broker["zone"] for broker in seen["brokers"]] == ["a", "b", "c"]

        assert [containers[f"broker-{zone}"].terminate() for zone in "abc"] == [0, 0, 0]
        store = "--broker=s3://lake/news/?endpoint=http://s3:9000"
        assert client.output_of("newsreel", "journals", "read", "notes/today", store) == "hello\n"

        # A second `up` must keep the keys.
        keys = (tmp_path / "keys/keys").read_text()
        assert containers["keys"].start(wait=False).wait() == 0
        assert (tmp_path / "keys/keys").read_text() == keys
