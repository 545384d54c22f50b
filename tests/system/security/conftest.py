import contextlib
import secrets as random_names

import pytest

from newsreel.gateway.client import DoorClient
from newsreel.testing import BrokerProcess
from newsreel.testing.security import Secrets


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="session")
def secured(tmp_path_factory, secrets):
    """A broker with keys and TLS, whose specs may name the folder `lake` beside it."""
    folder = tmp_path_factory.mktemp("secured")
    allowed = [str(folder / "lake")]
    with BrokerProcess(folder / "broker", secrets=secrets, allow_stores=allowed) as broker:
        broker.lake = folder / "lake"
        yield broker
        assert "Traceback" not in broker.output()
        assert secrets.key not in broker.output()
        assert "eyJ" not in broker.output(), "a token was logged"


@pytest.fixture
async def client_with(secured, secrets):
    async with contextlib.AsyncExitStack() as stack:

        def connect(token, timeout=30):
            credentials = secrets.credentials("").with_token(token)
            client = DoorClient(secured.url, credentials=credentials, timeout=timeout)
            stack.push_async_callback(client.close)
            return client

        yield connect


@pytest.fixture
def admin(client_with, secrets):
    return client_with(secrets.token())


@pytest.fixture
def mine():
    return f"mine{random_names.token_hex(4)}"


@pytest.fixture
def theirs():
    return f"theirs{random_names.token_hex(4)}"
