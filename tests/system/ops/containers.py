"""Runs what the deployment files would run in containers, as processes on loopback.

Commands and variables are the files' own. Only addresses and the paths of mounts are changed.
"""

import collections
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from newsreel.programs.tools import find_program
from newsreel.testing.ports import free_port
from newsreel.testing.process import ServerProcess
from tests.support.site import ROOT

_ADDRESS = re.compile(r"([\w.-]+):(\d{4})\b")
_OWN_HOSTS = ("0.0.0.0", "localhost")


def image(target):
    """The variables and the command of a stage of the Dockerfile."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    stage = re.search(rf"(?ms)^FROM (\S+) AS {target}$(.*?)(?=^FROM|\Z)", text)
    variables, command = ({}, None) if ":" in stage[1] else image(stage[1])
    for line in re.findall(r"(?m)^ENV (.*)", stage[2]):
        variables |= dict(pair.split("=") for pair in line.split() if not pair.startswith("PATH="))
    for line in re.findall(r"(?m)^CMD (.*)", stage[2]):
        command = json.loads(line)
    return variables, command


class Network:
    """Gives each host's port a free one on loopback. Any name that is asked for is known."""

    def __init__(self):
        self.aliases = {}
        self._ports = collections.defaultdict(free_port)

    def port(self, host, port):
        return self._ports[self.aliases.get(host, host), int(port)]

    def rewrite(self, text, own_host=None):
        def address(match):
            host = own_host if match[1] in _OWN_HOSTS else match[1]
            return f"127.0.0.1:{self.port(host, match[2])}"

        return _ADDRESS.sub(address, text)


class Container(ServerProcess):
    """`mounts` has a folder for each path inside. `probe()` says whether it is ready."""

    def __init__(self, log, network, host, command, variables, mounts):
        self.network, self.host, self.mounts = network, host, mounts
        self.probe = lambda: True
        self._words = [self.outside(word) for word in command]
        folders = [Path(sys.executable).parent, *os.environ["PATH"].split(os.pathsep)]
        if "etcd" in command:
            folders.insert(0, find_program("etcd", "etcd>=3.4").parent)
        if any("minio " in word for word in command):
            folders.insert(0, find_program("minio", "minio-server").parent)
        env = {name: self.outside(value) for name, value in variables.items()}
        env |= {
            "PATH": os.pathsep.join(map(str, folders)),
            "HOME": str(log.parent),
            "no_proxy": "*",
        }
        super().__init__(log, env=env)
        for folder in mounts.values():
            folder.mkdir(parents=True, exist_ok=True)

    def outside(self, text):
        """An address or path of the container, as it is on this machine."""
        paths = "|".join(map(re.escape, self.mounts))
        text = self.network.rewrite(text, self.host)
        return re.sub(rf"(?<![\w/:])({paths})\b", lambda match: str(self.mounts[match[1]]), text)

    def _command(self):
        return self._words

    def is_ready(self):
        return self.probe()

    def execute(self, *command, **options):
        """As `docker exec` or `kubectl exec`."""
        words = [self.outside(str(word)) for word in command]
        return subprocess.run(
            words, env=self._environment(), capture_output=True, timeout=600, **options
        )

    def output_of(self, *command, **options):
        done = self.execute(*command, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()
