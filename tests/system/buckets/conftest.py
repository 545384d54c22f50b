import json
import secrets

import pytest

from newsreel.testing import BrokerProcess
from tests.support.bucket_fixtures import client, command, local, name, s3, s3_broker, s3_server

__all__ = ["client", "command", "local", "name", "s3", "s3_broker", "s3_server"]


@pytest.fixture
def serve(s3, tmp_path):
    """Makes a broker with an empty disk and this store, for a `with` block."""

    def make(store, *args, env=None):
        data = tmp_path / f"broker-{secrets.token_hex(3)}"
        return BrokerProcess(data, args=["--store", store, *args], env=s3.environment | (env or {}))

    return make


@pytest.fixture
def verify(command):
    """The kind, begin and end of what `journals verify` finds in one journal."""

    def run(url, name, *options, fails=False):
        printed = command(url, "journals", "verify", name, "-o", "json", *options, fails=fails)
        verdict = json.loads(printed.out)
        assert verdict["sound"] != fails
        return [(found["kind"], found["begin"], found["end"]) for found in verdict["findings"]]

    return run
