"""The Compose file's services as processes. With Spark too: python -m tests.system.ops.compose"""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

from newsreel.programs.tools import find_program, java_home
from tests.support.site import ROOT
from tests.system.ops.containers import Container, Network, image

WITHOUT_SPARK = ("keys", "etcd", "s3", "broker-a", "broker-b", "broker-c", "client")


def services(folder):
    """As Docker Compose reads the file, which it checks against its schema. It needs no engine."""
    program = find_program("docker-compose", "docker-compose")
    command = [program, "--file", ROOT / "deploy/compose.yaml", "config", "--format=json"]
    env = {"DOCKER_HOST": f"unix://{folder}/no-engine", "DOCKER_CONFIG": str(folder)}
    return json.loads(subprocess.check_output(command, env=env))["services"]


@contextlib.contextmanager
def up(folder, names=None):
    """Starts each service once those that it depends on are healthy or done."""
    network, waiting, containers = Network(), services(folder), {}
    waiting = {name: waiting[name] for name in names or waiting}
    with contextlib.ExitStack() as stack:
        while waiting:
            due = [
                name
                for name, one in waiting.items()
                if not waiting.keys() & one.get("depends_on", {})
            ]
            for name in due:
                containers[name] = _container(folder, network, name, waiting.pop(name))
                stack.callback(containers[name].kill)
                containers[name].start(wait=False)
            for name in due:
                if name == "keys":
                    assert containers[name].wait() == 0, containers[name].output()
                else:
                    containers[name].wait_ready()
        yield containers


def _container(folder, network, name, service):
    variables, command = image(service["build"]["target"])
    variables |= service.get("environment", {})
    command = service["command"] or command
    if name == "spark-master":
        command = [
            {name: "127.0.0.1", "7077": str(network.port(name, 7077))}.get(w, w) for w in command
        ]
    mounts = {"/data": folder / f"{name}-data"}
    mounts |= {one["target"]: folder / one["source"] for one in service.get("volumes", ())}
    container = Container(folder / f"{name}.log", network, name, command, variables, mounts)
    container.env |= {
        "MINIO_CI_CD": "on",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
    }
    if check := service.get("healthcheck"):
        container.probe = lambda: container.execute(*check["test"][1:]).returncode == 0
    return container


def main():
    os.environ["JAVA_HOME"] = str(java_home())
    with tempfile.TemporaryDirectory() as folder, up(Path(folder)) as containers:
        client, rides = containers["client"], Path(folder, "rides.csv")
        rides.write_text("station,minutes\noslo,12\nbergen,30\noslo,8\n")
        client.output_of("newsreel", "ingest", rides, "--table=rides")
        worker = containers["spark-worker"]
        worker.probe = lambda: "Successfully registered" in worker.output()
        worker.wait_ready(300)
        query = "SELECT station, sum(minutes) AS minutes FROM rides GROUP BY 1 ORDER BY 1"
        answer = client.output_of("newsreel", "sql", query, "--output=csv")
        assert answer.split() == ["station,minutes", "bergen,30", "oslo,20"], answer
        assert "Asked to launch executor" in worker.output()
    print("The Compose file's commands ran a query on its Spark worker.")


if __name__ == "__main__":
    main()
