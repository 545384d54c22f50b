"""The manifests, and on their pods the procedures of docs/reference/operations.md."""

import asyncio
import contextlib
import json
import shutil

import pytest

import newsreel.aio
from newsreel import JournalSpec
from newsreel.model.units import parse_duration
from newsreel.server.tasks import START_TIMEOUT_SECONDS
from newsreel.testing import eventually
from newsreel.testing.consumer import ask
from newsreel.testing.security import Secrets
from tests.support.journals import Load, read_all
from tests.support.site import JSON_LINES, RIDE, ROOT, newsreel_command
from tests.system.ops import kubernetes
from tests.system.ops.containers import Network

TIMEOUT_SECONDS = 120


@pytest.mark.parametrize("folder", ["brokers", "consumer"])
def test_selectors_match_and_a_stop_has_time_to_drain(folder):
    objects = kubernetes.build(folder)
    [workload], [budget] = objects["StatefulSet"], objects["PodDisruptionBudget"]
    template = workload["spec"]["template"]
    spec, labels = template["spec"], template["metadata"]["labels"]
    selectors = [service["spec"]["selector"] for service in objects["Service"]]
    selectors += [one["spec"]["selector"]["matchLabels"] for one in (workload, budget)]
    selectors += [one["labelSelector"]["matchLabels"] for one in spec["topologySpreadConstraints"]]
    assert all(selector == labels for selector in selectors)
    [headless] = (one for one in objects["Service"] if one["spec"].get("clusterIP") == "None")
    assert headless["metadata"]["name"] == workload["spec"]["serviceName"]

    [container] = spec["containers"]
    [drain] = (one["value"] for one in container["env"] if one["name"].endswith("DRAIN_TIMEOUT"))
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert spec["terminationGracePeriodSeconds"] >= pause + parse_duration(drain) + 10


def test_a_broker_s_pod_outlasts_its_wait_for_etcd_and_commands_there_call_it_by_name():
    [workload] = kubernetes.build("brokers")["StatefulSet"]
    [container] = workload["spec"]["template"]["spec"]["containers"]
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > START_TIMEOUT_SECONDS
    assert {"name": "NEWSREEL_BROKER", "value": "$(NEWSREEL_ADVERTISE)"} in container["env"]


async def start_all(*processes):
    """At once, as Kubernetes would, so brokers must wait for their etcd."""
    for process in processes:
        process.start(wait=False)
    for process in processes:
        await asyncio.to_thread(process.wait_ready, TIMEOUT_SECONDS)


async def stop_all(*processes):
    stops = (asyncio.to_thread(process.terminate, TIMEOUT_SECONDS) for process in processes)
    assert await asyncio.gather(*stops) == [0] * len(processes)


# Eleven processes start, most of them after one another.
@pytest.mark.timeout(600)
@pytest.mark.long
async def test_an_upgrade_under_load_and_then_a_restore_from_a_copy_of_the_store(tmp_path):
    secrets, network = Secrets(tmp_path / "secrets"), Network()
    consumer_secrets, token = Secrets(tmp_path / "own", tls=False), tmp_path / "token"
    rights = ("--can=all", "--app=Counts", "--reads=rides", f"--out={token}")
    newsreel_command(
        "tokens", "create", *rights, f"--auth-keys-file={secrets.auth_keys_file}", check=True
    )
    kubernetes.write_secrets(tmp_path, secrets, consumer_secrets.auth_keys_file, token)
    network.aliases["brokers.newsreel.svc"] = "broker-0.broker.newsreel.svc"
    objects, store = kubernetes.build("brokers"), tmp_path / "store"
    settings = {"NEWSREEL_STORE": str(store), "NEWSREEL_LEASE": "20s"}
    brokers = [kubernetes.pod(tmp_path, network, objects, number, settings) for number in range(3)]
    settings = {"APPLICATION": "tests.support.site:Counts", "PYTHONPATH": str(ROOT)}
    consumer = kubernetes.pod(tmp_path, network, kubernetes.build("consumer"), 0, settings)
    etcd = kubernetes.etcd(tmp_path, network)
    credentials, urls = secrets.credentials(), ",".join(broker.url for broker in brokers)

    async def rides_counted():
        asker = secrets.credentials(consumer_secrets.token("read"))
        question = {"shard": "*", "after": "head"}
        answer = await asyncio.to_thread(ask, consumer.url, "/rides", None, question, asker)
        return list(answer.values())

    async with contextlib.AsyncExitStack() as stack:
        for process in (etcd, *brokers, consumer):
            stack.callback(process.kill)
        await start_all(*brokers, etcd)
        client = await stack.enter_async_context(
            newsreel.aio.connect(urls, credentials=credentials, timeout=TIMEOUT_SECONDS)
        )
        names = [f"busy/{number}" for number in range(3)]
        rides = JournalSpec("rides/part=000", labels={"table": "rides", **JSON_LINES})
        await client.apply(rides, *map(JournalSpec, names))
        await client.append(rides.name, RIDE * 5)
        await start_all(consumer)
        assert await eventually(rides_counted, TIMEOUT_SECONDS) == [5]

        async def whole_again():
            return all(len(journal.route) == 3 for journal in await client.journals())

        async with Load(client, names, in_flight=2, pause=0.05) as load:
            for broker in reversed(brokers):
                await stop_all(broker)
                await start_all(broker)
                await eventually(whole_again, TIMEOUT_SECONDS)
                await load.progress(5)
        await load.check(client)
        members = await client.brokers()
        assert [(one.id, one.zone) for one in members] == [
            (f"broker-{n}", f"zone-{n}") for n in range(3)
        ]

        await stop_all(consumer)
        await stop_all(*brokers)
        shutil.copytree(store, tmp_path / "backup")

        etcd.kill()
        for process in (etcd, *brokers, consumer):
            shutil.rmtree(process.mounts["/data"])
        shutil.rmtree(store)
        brokers[0].env["NEWSREEL_STORE"] = str(tmp_path / "backup")
        await start_all(brokers[0], etcd)
        restore = ("newsreel", "journals", "restore", "--output=json")
        restored = (await asyncio.to_thread(brokers[0].output_of, *restore)).splitlines()
        assert {json.loads(line)["outcome"] for line in restored} == {"restored"}
        for name in names:
            assert await read_all(client, name) == load.expected(name)
        # So that only the restored state can account for them.
        assert await client.prune(rides.name, end=len(RIDE) * 5)
        await client.append(rides.name, RIDE * 2)
        await start_all(consumer)
        assert await eventually(rides_counted, TIMEOUT_SECONDS) == [7]
