"""Judges newsreel by Gazette's own programs: `python -m tests.gateway.gazette --help`.

It runs in a network namespace of its own, since a Gazette broker listens on every interface.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

import newsreel
from newsreel.programs.tools import find_program
from newsreel.testing import Cluster
from newsreel.testing.security import Secrets
from tests.gateway.gazette import commands, migration
from tests.gateway.gazette.programs import Gazctl, Gazette, GazettesEtcd, program
from tests.harness.chaos import network
from tests.support.s3_server import S3Server

# The options of each cluster's Secrets.
SETUPS = {
    "plain": None,
    "tokens": {"keys": True, "tls": False},
    "tls": {"keys": False, "tls": True},
    "mutual-tls-and-tokens": {"keys": True, "mutual": True},
}


class World:
    """Three brokers of ours, a store on S3, and gazctl set up to reach both."""

    def __init__(self, stack, options, folder, s3, setup):
        self.folder, self.s3 = folder, s3
        self.store = s3.new_url() + "&region=us-east-1"
        self._stack, self._options = stack, options
        secrets = setup and Secrets(folder / "secrets", **setup)
        self.cluster = stack.enter_context(Cluster(folder, env=s3.environment, secrets=secrets))
        credentials = secrets and secrets.credentials()
        self.client = stack.enter_context(
            newsreel.connect(self.cluster.url, credentials=credentials)
        )
        settings = {"ADDRESS": self.cluster.brokers[0].url}
        if secrets:
            settings["AUTH_KEYS"] = secrets.keys and secrets.key
            settings["TRUSTED_CA_FILE"] = secrets.tls and secrets.ca_file
            settings["CERT_FILE"] = secrets.mutual and secrets.cert_file
            settings["CERT_KEY_FILE"] = secrets.mutual and secrets.key_file
        env = {
            f"{server}_{name}": str(value)
            for server in ("BROKER", "CONSUMER")
            for name, value in settings.items()
            if value
        }
        self.gazctl = Gazctl(options.gazctl, folder, env | s3.environment)
        self._gazettes_etcd = None

    def gazette(self, name):
        """A cluster of one real broker, not yet started."""
        if self._gazettes_etcd is None:
            etcd = GazettesEtcd(self._options.etcd, self.folder / "gazettes-etcd")
            self._gazettes_etcd = self._stack.enter_context(etcd)
        env = self.s3.environment | {"BROKER_FILE_ROOT": "/"}
        return Gazette(self._options.gazette, self.folder, self._gazettes_etcd.url, env, name)


def gazette_passes_our_contract(world):
    with world.gazette("contract") as broker:
        tests = Path(__file__).with_name("test_contract.py")
        command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={world.folder}/contract"]
        env = os.environ | {"CONTRACT_BROKER": broker.url}
        done = subprocess.run([*command, tests], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m tests.gateway.gazette", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--gazctl", type=program, required=True)
    parser.add_argument("--gazette", type=program, help="also try the migrations and the contract")
    parser.add_argument("--etcd", type=program, help="etcd 3.5 or later, which --gazette needs")
    parser.add_argument("--only", default="", help="run only the checks whose title has this text")
    options = parser.parse_args()
    if options.gazette and not options.etcd:
        parser.error("--gazette needs --etcd: Gazette refuses an etcd older than 3.5")
    return options


def run(options, folder, s3):
    """Yields whether each check passed."""
    plan = [
        (title, setup, commands.checks(with_tokens=bool(setup and setup["keys"])))
        for title, setup in SETUPS.items()
    ]
    if options.gazette:
        plan.append(("gazette", None, [*migration.CHECKS, gazette_passes_our_contract]))
    for title, setup, checks in plan:
        chosen = [check for check in checks if options.only in f"{title}: {check.__name__}"]
        with contextlib.ExitStack() as stack:
            world = chosen and World(stack, options, folder / title, s3, setup)
            for check in chosen:
                began, outcome = time.monotonic(), "ok"
                try:
                    check(world)
                except (Exception, pytest.fail.Exception):
                    traceback.print_exc()
                    outcome = "FAILED"
                seconds = time.monotonic() - began
                print(f"{outcome:6} {title}: {check.__name__} ({seconds:.0f} s)", flush=True)
                yield outcome == "ok"


def main():
    options = parse_options()
    if not network.is_private():
        # These may have to be fetched, which the private network cannot do.
        find_program("etcd", "etcd>=3.4")
        find_program("minio", "minio-server")
        try:
            network.become_private()
        except network.NoNamespacesError as error:
            sys.exit(str(error))
    network.raise_loopback()
    folder = Path(tempfile.mkdtemp(prefix="newsreel-gazette-"))
    with S3Server(folder / "s3") as s3:
        os.environ.update(s3.environment)
        passed = list(run(options, folder, s3))
    print(f"{sum(passed)} of {len(passed)} checks passed.")
    if not (passed and all(passed)):
        sys.exit(f"The logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
