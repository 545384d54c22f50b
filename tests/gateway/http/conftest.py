import uuid

import pytest

import newsreel
from tests.gateway.http.caller import Caller


@pytest.fixture(scope="module")
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
def make(client, newsreel_broker):
    """Makes a table, and gives its caller."""

    def make(**definition):
        name = f"http_{uuid.uuid4().hex}"
        client.create_table(name, **definition)
        return Caller(newsreel_broker.url, name)

    return make
