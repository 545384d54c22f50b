import uuid

import pytest

import newsreel
from newsreel.tables.making import ensure_table


@pytest.fixture(scope="session")
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
def make_table(client):
    def make(schema=None, **options):
        return ensure_table(client, f"t{uuid.uuid4().hex[:12]}", schema, **options)

    return make
