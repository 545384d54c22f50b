"""Signed URLs verify for every name, and last as long as they say."""

import base64
import itertools
import json
import string
import time
import urllib.request
from urllib.parse import parse_qsl, urlsplit

import pytest

from newsreel.model.fragment import Fragment
from newsreel.store import fragments
from newsreel.store.base import SignedUrl
from newsreel.store.urls import open_store
from tests.support.scripted_http import Reply, ScriptedServer

# A store's prefix may hold any of these, and a journal's name some.
SIGNS = [*string.punctuation.replace("/", ""), " ", "é", "中", "%41", "%2F"]


def iso(moment):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def fields_of(signed):
    return dict(parse_qsl(urlsplit(signed.url).query))


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_a_url_verifies_whatever_the_name_holds(signed_in, kind):
    store = open_store(signed_in(kind).new_url())
    # Azure takes a backslash for a slash.
    paths = [f"a{sign}b/part=000" for sign in SIGNS if (kind, sign) != ("azure", "\\")]
    for path in paths:
        store.put(path, [path.encode()])
        began = time.time()
        [signed] = store.sign([path], 60)
        assert began + 59 < signed.expires <= time.time() + 60
        with urllib.request.urlopen(signed.url) as reply:
            assert reply.read() == b"".join(store.get(path)) == path.encode()


@pytest.fixture
def role(monkeypatch):
    """A container's credential service. Each session has the next of `lives`."""

    def answer(request):
        server.end = int(time.time()) + next(server.lives)
        token = f"session-{len(server.requests)}"
        keys = {"AccessKeyId": "role", "SecretAccessKey": "secret", "Token": token}
        return Reply(200, json.dumps(keys | {"Expiration": iso(server.end)}).encode())

    with ScriptedServer(answer) as server:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{server.endpoint}/role")
        yield server


def test_a_url_claims_no_more_than_its_roles_session_has_left(role):
    role.lives = iter([3000])
    store = open_store(f"s3://lake/?endpoint={role.endpoint}")
    [short], [long] = store.sign(["a"], 60), store.sign(["a"], 86400)
    assert fields_of(short)["X-Amz-Expires"] == "60"
    assert 2900 < int(fields_of(long)["X-Amz-Expires"]) <= 3000
    assert role.end - 100 < long.expires <= role.end


def test_a_session_about_to_end_is_renewed_before_it_signs(role):
    role.lives = itertools.chain([120], itertools.repeat(3000))
    [signed] = open_store(f"s3://lake/?endpoint={role.endpoint}").sign(["a"], 900)
    assert fields_of(signed)["X-Amz-Expires"] == "900"
    assert fields_of(signed)["X-Amz-Security-Token"] == "session-2"


@pytest.mark.parametrize("stated", [False, True])
def test_a_session_in_the_environment(s3, monkeypatch, stated):
    end = int(time.time()) + 3000
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session")
    if stated:
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", iso(end))
    [signed] = open_store(s3.new_url()).sign(["a"], 86400)
    assert end - 100 < signed.expires <= end if stated else signed.expires == 0


@pytest.fixture
def entra(monkeypatch):
    def answer(request):
        if "/oauth2/" in request.target:
            return Reply(200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode())
        assert "comp=userdelegationkey" in request.target
        asked = request.body.decode()
        start, end = (asked.split(f"{tag}>")[1][:-2] for tag in ("Start", "Expiry"))
        server.keys.append(end)
        key = {"SignedOid": "o", "SignedTid": "t", "SignedStart": start, "SignedExpiry": end}
        key |= {"SignedService": "b", "SignedVersion": "2022-11-02"}
        key["Value"] = base64.b64encode(b"key").decode()
        body = "".join(f"<{tag}>{value}</{tag}>" for tag, value in key.items())
        return Reply(200, f"<UserDelegationKey>{body}</UserDelegationKey>".encode())

    with ScriptedServer(answer) as server:
        server.keys = []
        monkeypatch.setenv("AZURE_AUTHORITY_HOST", server.endpoint)
        monkeypatch.setenv("AZURE_CLIENT_ID", "client")
        monkeypatch.setenv("AZURE_CLIENT_SECRET", "secret")
        yield server, open_store(f"azure-ad://tenant/account/box/?endpoint={server.endpoint}")


@pytest.mark.parametrize("seconds", [3600, 7 * 86400])
def test_one_delegation_key_signs_a_whole_listing_and_outlasts_its_urls(entra, seconds):
    server, store = entra
    urls = store.sign([f"part=000/{number}" for number in range(1400)], seconds)
    [key_ends] = server.keys
    assert len(urls) == 1400
    assert all(iso(one.expires) <= fields_of(one)["se"] <= key_ends for one in urls)


def test_entra_id_gives_no_url_that_azure_would_refuse(entra):
    urls = entra[1].sign(["a=b+c", "é", "5%"], 60)
    assert [one is not None for one in urls] == [True, False, False]


def test_files_of_several_stores_come_back_in_order_up_to_the_first_unsigned(monkeypatch):
    class Slow:
        def __init__(self, url):
            self.most = int(url)

        def sign(self, paths, seconds):
            return [SignedUrl(f"for {path}", 7) for path in paths[: self.most]]

    monkeypatch.setattr(fragments, "open_store", Slow)
    stores = ["9", "1", "", "9", "1", "9"]
    files = [Fragment("news", at, at + 1, store=it, path=str(at)) for at, it in enumerate(stores)]
    found = [(one.url, one.url_expires) for one in fragments.signed(files, 60)]
    assert found == [("for 0", 7), ("for 1", 7), ("", 0), ("for 3", 7)]
