"""Credentials, options and failures of stores across a network."""

import dataclasses
import gzip
import json
import random
import socket
import traceback
import urllib.parse

import pytest

from newsreel.model.errors import ArchivedError, BlobNotFoundError, DiskError, StoreError
from newsreel.model.fragment import Codec
from newsreel.store.address import parse_address
from newsreel.store.backends import remote
from newsreel.store.fragments import read_fragment, signed, write_fragment
from newsreel.store.health import check_health
from newsreel.store.urls import open_store
from newsreel.testing.ports import free_port
from tests.support import s3_server
from tests.support.scripted_http import Reply, ScriptedServer, forward

pytestmark = pytest.mark.usefixtures("short_retries")
MIB = 1 << 20
SECRET = "c2VjcmV0LXRoYXQtbXVzdC1ub3Qtc2hvdw=="


def calls(store):
    return [
        lambda: list(store.list("a/")),
        lambda: list(store.get("a/b")),
        lambda: store.put("a/b", [b"."]),
        lambda: store.delete("a/b"),
        lambda: check_health(store.url),
    ]


def assert_fails(url, cause, temporary=None):
    store = open_store(url)
    for call in calls(store):
        with pytest.raises(StoreError, match=cause) as caught:
            call()
        assert not isinstance(caught.value, BlobNotFoundError)
        assert store.url in str(caught.value)
        assert temporary in (None, caught.value.temporary)
        assert SECRET[:20] not in "".join(traceback.format_exception(caught.value))


def url_of(fragment):
    return signed([fragment], 60)[0].url


def key_of(store, path):
    return {"Bucket": "lake", "Key": parse_address(store.url).folder + path}


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_a_missing_bucket_is_not_a_missing_file(signed_in, kind):
    assert_fails(signed_in(kind).new_url(bucket="absent"), "bucket or container does not exist")


@pytest.mark.parametrize(
    ("kind", "variable"), [("s3", "AWS_SECRET_ACCESS_KEY"), ("azure", "AZURE_ACCOUNT_KEY")]
)
def test_wrong_credentials(signed_in, monkeypatch, kind, variable):
    url = signed_in(kind).new_url()
    monkeypatch.setenv(variable, SECRET)
    assert_fails(url, "access was refused")


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (400, "ExpiredToken", "have expired"),
        (403, "RequestTimeTooSkewed", "clock"),
        (400, "AuthorizationHeaderMalformed", "another region"),
        (301, "PermanentRedirect", "another region"),
        (503, "SlowDown", r"overloaded \(HTTP 503 SlowDown\)"),
        (400, "InvalidArgument", "refused the request"),
    ],
)
def test_what_a_server_says_is_explained_but_not_repeated(s3, status, code, cause):
    body = f"<Error><Code>{code}</Code><Token-0>{SECRET}</Token-0></Error>".encode()
    with ScriptedServer(lambda request: Reply(status, body)) as server:
        assert_fails(s3.new_url(endpoint=server.endpoint), cause)


@pytest.mark.parametrize(
    ("scheme", "status", "code"),
    [("s3", 403, "InvalidObjectState"), ("azure", 409, "BlobArchived")],
)
def test_an_archived_file_is_named_as_the_cause(monkeypatch, scheme, status, code):
    def answer(request):
        if request.method == "PUT":
            return Reply(200, headers={"etag": "1"})
        return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    for name in ("AWS_ACCESS_KEY_ID", "AZURE_ACCOUNT_NAME"):
        monkeypatch.setenv(name, "tests")
    for name in ("AWS_SECRET_ACCESS_KEY", "AZURE_ACCOUNT_KEY"):
        monkeypatch.setenv(name, SECRET)
    with ScriptedServer(answer) as server:
        url = f"{scheme}://lake/?endpoint={server.endpoint}"
        fragment = write_fragment(url, "cold", 0, 2, Codec.GZIP, "", lambda: [b"ok"])
        for signed_url in (None, url_of(fragment)):
            with pytest.raises(ArchivedError, match=r"archive tier.*Restore it") as caught:
                list(read_fragment(fragment, signed_url=signed_url))
            assert caught.value.path == fragment.path
            assert "credentials" not in str(caught.value)


def test_nothing_listens(s3):
    address = f"127.0.0.1:{free_port()}"
    assert_fails(s3.new_url(endpoint=f"http://{address}"), "connection was refused")
    assert_fails(f"hdfs://{address}/lake/", "refused", temporary=False)


def test_a_silent_server_is_given_up_on(s3, monkeypatch):
    policy = dataclasses.replace(remote.RETRY_POLICY, silence_seconds=0.1, retries=1)
    monkeypatch.setattr(remote, "RETRY_POLICY", policy)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert_fails(
            s3.new_url(endpoint=f"http://{address}"), "did not answer in time", temporary=True
        )
        assert_fails(f"hdfs://{address}/lake/", "did not answer in time", temporary=True)


def test_a_brief_outage_is_retried(s3, proxy):
    proxy.script = lambda it: Reply(503) if len(proxy.requests) % 3 else forward(it, s3.port)
    url = s3.new_url(endpoint=proxy.endpoint)
    check_health(url)
    fragment = write_fragment(url, "busy", 0, 2, Codec.GZIP, "", lambda: [b"ok"])
    signed_url = url_of(fragment)
    assert list(read_fragment(fragment, signed_url=signed_url)) == [b"ok"]
    assert len(proxy.requests) == 15


@pytest.mark.parametrize("by_url", [False, True])
def test_a_download_carries_on_after_dropped_connections(s3, proxy, by_url):
    data = random.Random(2).randbytes(6 * MIB)
    url = s3.new_url(endpoint=proxy.endpoint)
    fragment = write_fragment(url, "drop", 0, len(data), Codec.NONE, "", lambda: [data])
    proxy.script = lambda it: dataclasses.replace(forward(it, s3.port), cut_after=400_000)
    signed_url = url_of(fragment) if by_url else None
    assert b"".join(read_fragment(fragment, signed_url=signed_url, hold=len(data))) == data


def test_a_listing_of_many_pages(s3, proxy):
    def small_pages(request):
        request.headers.pop("authorization")
        request.target += "&max-keys=2" if "list-type" in request.target else ""
        return forward(request, s3.port)

    s3.make_public_bucket("paged")
    proxy.script = small_pages
    store = open_store(s3.new_url(bucket="paged", endpoint=proxy.endpoint))
    names = [f"a/{number}" for number in range(7)]
    for name in names:
        store.put(name, [b"."])
    assert [blob.path for blob in store.list("a/")] == names
    assert sum("list-type" in request.target for request in proxy.requests) == 4


def test_a_name_that_cannot_be_listed_is_named_as_the_cause(s3):
    entry = "<Key>a//b</Key><Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified>"
    body = f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>".encode()
    with (
        ScriptedServer(lambda request: Reply(200, body)) as server,
        pytest.raises(StoreError, match="whose name has '//'"),
    ):
        list(open_store(s3.new_url(endpoint=server.endpoint)).list(""))


def test_other_tools_see_the_same_names_and_the_encoding(s3):
    store = open_store(s3.new_url("a b%25/"))
    codec = Codec.GZIP_OFFLOAD_DECOMPRESSION
    fragment = write_fragment(store.url, "t/p=5%+é", 0, 2, codec, "", lambda: [b"ok"])
    found = s3.client.get_object(**key_of(store, fragment.path))
    assert found["ContentEncoding"] == "gzip"
    assert gzip.decompress(found["Body"].read()) == b"ok"


@pytest.mark.parametrize("size", [1, 9 * MIB])
@pytest.mark.parametrize("acl", ["", "bucket-owner-full-control"])
def test_options_reach_the_server_with_the_request_that_starts_a_file(s3, proxy, size, acl):
    options = f"&ACL={acl}&StorageClass=REDUCED_REDUNDANCY&SSEKMSKeyId={s3_server.KMS_KEY}"
    store = open_store(s3.new_url(endpoint=proxy.endpoint) + options)
    store.put("a", [bytes(size)], gzip_encoded=True)
    found = s3.client.head_object(**key_of(store, "a"))
    assert (found["StorageClass"], found["ContentEncoding"]) == ("REDUCED_REDUNDANCY", "gzip")
    assert (found["ServerSideEncryption"], found["ContentLength"]) == ("aws:kms", size)
    first, *later = proxy.requests
    assert first.headers.get("x-amz-acl", "") == acl
    assert ("x-amz-acl" in first.headers["authorization"]) == bool(acl)
    assert len(later) == (3 if size > 1 else 0)
    assert not any("x-amz-acl" in request.headers for request in later)
    assert b"".join(store.get("a")) == bytes(size)


@pytest.mark.parametrize("options", ["", "&acl=private"])
def test_an_upload_holds_few_parts_and_is_aborted_if_it_fails(s3, proxy, options):
    def pieces():
        for given in range(56):
            sent = sum(len(request.body) for request in proxy.requests) // MIB
            assert given - sent <= 32
            yield bytes(MIB)
        raise DiskError("the spool is gone")

    store = open_store(s3.new_url(endpoint=proxy.endpoint) + options)
    with pytest.raises(DiskError):
        store.put("a", pieces())
    assert any(request.method == "DELETE" for request in proxy.requests)
    assert list(store.list("")) == []


def test_a_signed_url_needs_no_credentials_and_stays_out_of_errors(s3, monkeypatch):
    url = s3.new_url()
    fragment = write_fragment(url, "sign", 0, 2, Codec.GZIP, "", lambda: [b"ok"])
    store = open_store(url)
    signed_url = url_of(fragment)
    monkeypatch.setattr("newsreel.store.fragments.open_store", None)
    assert list(read_fragment(fragment, signed_url=signed_url)) == [b"ok"]
    query = dict(urllib.parse.parse_qsl(signed_url.partition("?")[2]))
    expired = signed_url.replace(query["X-Amz-Date"], "20200101T000000Z")
    for bad_url, cause in [(expired, "have expired"), (signed_url + "0", "access was refused")]:
        with pytest.raises(StoreError, match=cause) as caught:
            list(read_fragment(fragment, signed_url=bad_url))
        assert query["X-Amz-Signature"] not in "".join(traceback.format_exception(caught.value))
    store.delete(fragment.path)
    with pytest.raises(BlobNotFoundError):
        list(read_fragment(fragment, signed_url=signed_url))


def test_aws_profiles(s3_server, tmp_path, monkeypatch):
    url = s3_server.new_url()
    assert_fails(url, "has no credentials")
    assert_fails(f"{url}&profile=lake", "profile 'lake', which is not configured")
    keys = s3_server.environment
    (tmp_path / "aws-credentials").write_text(
        f"[lake]\naws_access_key_id={keys['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key={keys['AWS_SECRET_ACCESS_KEY']}\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "lake")
    check_health(url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    check_health(f"{url}&profile=lake")


def test_the_urls_endpoint_beats_the_environments(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
    check_health(s3.new_url())
    assert proxy.requests == []


@pytest.mark.parametrize(("scheme", "cloud"), [("s3", "AWS"), ("gs", "GOOGLE")])
def test_a_public_bucket_needs_no_credentials(s3_server, monkeypatch, scheme, cloud):
    s3_server.make_public_bucket(f"public{scheme}")
    monkeypatch.setenv(f"{cloud}_SKIP_SIGNATURE", "1")
    url = f"{scheme}://public{scheme}/?endpoint={s3_server.endpoint}"
    check_health(url)
    assert open_store(url).sign(["a"], 60) == [None]


def test_a_malformed_google_key(gcs_server, monkeypatch):
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(SECRET))
    assert_fails(gcs_server.new_url(), "credentials or options are missing or malformed")


def test_azures_own_variables(azure_server, monkeypatch):
    assert_fails(azure_server.new_url(), "belongs to no account")
    account, key = azure_server.environment.values()
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName={account};AccountKey={key}")
    check_health(azure_server.new_url())
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", account)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", azure_server.account_sas())
    store = open_store(azure_server.new_url())
    check_health(store.url)
    assert store.sign(["a"], 60) == [None]
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=2019-12-12&sig={SECRET}")
    assert_fails(azure_server.new_url(), "refused")


def test_azure_ad_trades_its_secret_for_a_token(monkeypatch):
    def answer(request):
        if request.target.startswith("/tenant/oauth2/"):
            if b"client_secret=right" not in request.body:
                return Reply(401, SECRET.encode())
            return Reply(200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode())
        return Reply(201, headers={"etag": "1"})

    with ScriptedServer(answer) as server:
        monkeypatch.setenv("AZURE_AUTHORITY_HOST", server.endpoint)
        monkeypatch.setenv("AZURE_CLIENT_ID", "client")
        monkeypatch.setenv("AZURE_CLIENT_SECRET", "right")
        url = f"azure-ad://tenant/account/box/lake/?endpoint={server.endpoint}"
        open_store(url).put("a", [b"."])
        assert server.requests[-1].target == "/box/lake/a"
        assert server.requests[-1].headers["authorization"] == "Bearer granted"
        monkeypatch.setenv("AZURE_CLIENT_SECRET", SECRET)
        assert_fails(url.replace("lake", "other"), "no credentials could be obtained")


def test_hdfs_names_a_refusal_without_a_stack_trace(hdfs_server, monkeypatch):
    url = hdfs_server.new_url()
    monkeypatch.setenv("HADOOP_USER_NAME", "stranger")
    with pytest.raises(StoreError, match="Permission denied: user=stranger") as caught:
        check_health(url)
    assert ".java" not in str(caught.value)
