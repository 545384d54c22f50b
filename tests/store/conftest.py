import os
import sys
from types import SimpleNamespace

import pytest

from newsreel.store import checked, urls
from newsreel.store.backends import remote
from newsreel.store.urls import normalise, open_store
from tests.support.azure_server import AzureServer
from tests.support.gcs_server import GcsServer
from tests.support.hdfs_server import HdfsServer
from tests.support.s3_server import S3Server
from tests.support.scripted_http import Reply, ScriptedServer, forward


@pytest.fixture(scope="session")
def metadata_service():
    with ScriptedServer(lambda request: Reply(404)) as server:
        yield server


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, metadata_service):
    """No credentials of the developer's, and no way to a real metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HADOOP_", "IDENTITY_")):
            monkeypatch.delenv(name)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
        monkeypatch.setenv(name, metadata_service.address)
    for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT", "AZURE_AUTHORITY_HOST"):
        monkeypatch.setenv(name, metadata_service.endpoint)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    # It reads its variable once, when it is imported.
    if loaded := sys.modules.get("google.auth.compute_engine._metadata"):
        monkeypatch.setattr(loaded, "_GCE_METADATA_HOST", metadata_service.address)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    urls._open.cache_clear()
    checked._remembered.clear()
    metadata_service.requests.clear()
    yield
    assert metadata_service.requests == []


@pytest.fixture
def short_retries(monkeypatch):
    policy = remote.RetryPolicy(
        retries=3,
        overloaded_seconds=0.05,
        first_pause_seconds=0.005,
        longest_pause_seconds=0.02,
        silence_seconds=10,
    )
    monkeypatch.setattr(remote, "RETRY_POLICY", policy)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory, s3_server):
    with GcsServer(tmp_path_factory.mktemp("gcs"), s3_server) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    with AzureServer(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture(scope="session")
def hdfs_server(tmp_path_factory):
    with HdfsServer(tmp_path_factory.mktemp("hdfs")) as server:
        yield server


@pytest.fixture
def folder_server(tmp_path):
    return SimpleNamespace(
        environment={}, new_url=lambda prefix="": normalise(tmp_path / "store" / prefix)
    )


@pytest.fixture
def signed_in(request, monkeypatch, isolated):
    """Gives the server of a kind, with its credentials in the environment."""

    def sign_in(kind):
        server = request.getfixturevalue(f"{kind}_server")
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        return server

    return sign_in


@pytest.fixture(params=["folder", "s3", "gcs", "azure", "hdfs"])
def server(request, signed_in):
    return signed_in(request.param)


@pytest.fixture
def store(server):
    return open_store(server.new_url())


@pytest.fixture
def s3(signed_in):
    return signed_in("s3")


@pytest.fixture
def proxy(s3):
    with ScriptedServer(lambda request: forward(request, s3.port)) as server:
        yield server
