import uuid

import pytest

import newsreel
from tests.gateway.gazette.stubs import JournalStub


@pytest.fixture(scope="module")
def stub(newsreel_broker):
    with JournalStub(newsreel_broker.url) as stub:
        yield stub


@pytest.fixture(scope="module")
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
def name():
    return f"gazette/{uuid.uuid4().hex}/part=000"
