"""A standalone Spark cluster on loopback, from the scripts that come with PySpark."""

import json
import re
import sys
import urllib.request
from pathlib import Path

import pyspark

from newsreel.programs.tools import java_home
from newsreel.testing.ports import free_port
from newsreel.testing.process import ServerProcess, answers_ok

HOST = "127.0.0.1"
SPARK_HOME = Path(pyspark.__file__).parent
# Several JVMs share few cores here, and most of what each runs is start-up code.
LIGHT_JVM = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1"

_TASK = re.compile(r"Executor: (\w+) [\w ]*?task (\d+)\.\d+ in stage (\S+) \(TID (\d+)\)")


def environment(folder, host=HOST):
    scratch = folder / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    # Without its `python` folder, whose zip file every Python worker would compile anew.
    home = folder / "home"
    home.mkdir()
    for part in ("bin", "jars"):
        (home / part).symlink_to(SPARK_HOME / part)
    return {
        "JAVA_HOME": str(java_home()),
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": host,
        "SPARK_LOCAL_HOSTNAME": host,
        "SPARK_LOCAL_DIRS": str(scratch),
        "SPARK_DAEMON_JAVA_OPTS": f"{LIGHT_JVM} -Dspark.master.rest.enabled=false",
        "PYSPARK_PYTHON": sys.executable,
        "TMPDIR": str(scratch),
        # Executors must get by without the bucket's keys.
        "AWS_ACCESS_KEY_ID": "nobody",
        "AWS_SECRET_ACCESS_KEY": "nothing",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class _Daemon(ServerProcess):
    def __init__(self, folder, host=HOST):
        super().__init__(folder / "daemon.log", env=environment(folder, host))
        self.host = host
        self.folder = folder

    def _before_start(self):
        self.web = f"http://{self.host}:{free_port(self.host)}"

    def launch(self, main_class):
        script = [
            "bash",
            str(SPARK_HOME / "bin/spark-class"),
            f"org.apache.spark.deploy.{main_class}",
        ]
        return [*script, "--host", self.host, "--webui-port", self.web.rpartition(":")[2]]

    def state(self):
        if not answers_ok(f"{self.web}/json/"):
            return {}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.web}/json/") as answer:
            return json.load(answer)


class Master(_Daemon):
    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self.url = f"spark://{HOST}:{self.port}"

    def _command(self):
        return [*self.launch("master.Master"), "--port", str(self.port)]

    def is_ready(self):
        return self.state().get("status") == "ALIVE"


class Worker(_Daemon):
    """It has one core. Killing it kills its executor too."""

    def __init__(self, folder, master, host):
        super().__init__(folder, host)
        self._master = master

    def _command(self):
        resources = ["--cores", "1", "--memory", "2g", "--work-dir", str(self.folder / "work")]
        return [*self.launch("worker.Worker"), *resources, self._master.url]

    def is_ready(self):
        return bool(self.state().get("masterurl"))

    def running_tasks(self):
        """Those that the log of its latest executor has begun and not ended."""
        logs = self.folder.glob("work/*/*/stderr")
        log = max(logs, key=lambda log: (log.parts[-3], int(log.parts[-2])), default=None)
        latest = {} if log is None else {id: e for e, _, _, id in _TASK.findall(log.read_text())}
        return {f"{log.parts[-3]} task {id}" for id in latest if latest[id] == "Running"}

    def work(self):
        """The application, stage and partition of each task that it ever began."""
        return [
            (log.parts[-3], stage, partition)
            for log in self.folder.glob("work/*/*/stderr")
            for event, partition, stage, _ in _TASK.findall(log.read_text())
            if event == "Running"
        ]


class Program(ServerProcess):
    """A driver. Killing it kills its JVM too."""

    def __init__(self, folder, command, env):
        super().__init__(folder / "driver.log", env=environment(folder) | env)
        self._words = command

    def _command(self):
        return list(map(str, self._words))

    def is_ready(self):
        return True
