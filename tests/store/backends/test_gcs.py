"""What is particular to Google: its credentials, keyless signing, and encoded files."""

import contextlib
import dataclasses
import random
import threading
import time

import obstore
import pytest
from google.auth.compute_engine import _metadata
from obstore.store import GCSStore

from newsreel.model.errors import StoreError
from newsreel.model.fragment import Codec
from newsreel.store.address import parse_address
from newsreel.store.backends import gcs as gcs_module
from newsreel.store.backends import google_account
from newsreel.store.fragments import read_fragment, signed, write_fragment
from newsreel.store.health import check_health
from newsreel.store.urls import open_store
from tests.support.gcs_server import LARGE_BYTES
from tests.support.scripted_http import Reply

pytestmark = pytest.mark.usefixtures("short_retries")


@pytest.fixture
def gcs(signed_in, monkeypatch):
    server = signed_in("gcs")
    monkeypatch.setattr(google_account, "_IAM", server.endpoint)
    yield server
    server.script = server.answer


@pytest.fixture
def keyless(gcs, monkeypatch):
    """As on an instance that has a service account."""
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setenv("GCE_METADATA_IP", gcs.address)
    monkeypatch.setattr(_metadata, "_GCE_METADATA_HOST", gcs.address)
    return gcs


@pytest.fixture
def federate(gcs, monkeypatch):
    def sign_in(**options):
        for name, value in servers.enter_context(gcs.federated(**options)).items():
            monkeypatch.setenv(name, value)

    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with contextlib.ExitStack() as servers:
        yield sign_in


def write(url):
    return write_fragment(url, "rides/part=000", 0, 2, Codec.NONE, "", lambda: [b"ok"])


def by_url(fragment):
    return b"".join(read_fragment(fragment, signed_url=fragment.url))


def at_iam(server, script):
    server.script = lambda it: (it.target.endswith(":signBlob") and script()) or server.answer(it)


@pytest.mark.parametrize("impersonating", [False, True])
def test_an_external_account(gcs, federate, impersonating):
    federate(impersonating=impersonating)
    url = gcs.new_url()
    check_health(url)
    [fragment] = signed([write(url)], 60)
    assert bool(fragment.url) == impersonating
    assert by_url(fragment) == b"ok"


def test_an_external_account_that_is_refused(gcs, federate):
    federate(impersonating=True, subject_token="stale")
    with pytest.raises(StoreError, match="no credentials could be obtained") as caught:
        check_health(gcs.new_url())
    assert not caught.value.temporary


def test_a_token_service_that_is_overloaded_is_not_a_lack_of_credentials(gcs, federate):
    federate(impersonating=False)
    gcs.script = lambda request: Reply(429)
    with pytest.raises(StoreError, match="overloaded") as caught:
        check_health(gcs.new_url())
    assert caught.value.temporary


def test_keyless_urls_are_signed_sixteen_at_once(keyless, monkeypatch):
    monkeypatch.setattr(gcs_module, "_SIGNING_SECONDS", 600)
    fragment, together = write(keyless.new_url()), threading.Barrier(16, timeout=60)
    threads, sign = set(), google_account.GoogleAccount.sign

    def count(*arguments):
        threads.add(threading.current_thread())
        return sign(*arguments)

    monkeypatch.setattr(google_account.GoogleAccount, "sign", count)
    at_iam(keyless, lambda: together.wait() < 0)
    found = signed([fragment] * 48, 60)
    assert [by_url(one) for one in found if one.url] == [b"ok"] * 48
    assert len(threads) == 16


def test_slow_signing_answers_for_the_first_files_and_wastes_none(keyless, monkeypatch):
    monkeypatch.setattr(gcs_module, "_SIGNING_SECONDS", 0)
    fragment, calls = write(keyless.new_url()), []
    at_iam(keyless, lambda: calls.append(None))
    [first] = signed([fragment] * 1400, 60)
    assert (by_url(first), len(calls)) == (b"ok", 1)


def test_a_keyless_url_is_promised_no_longer_than_googles_key(keyless):
    [fragment] = signed([write(keyless.new_url())], 7 * 86400)
    assert "X-Goog-Expires=43200&" in fragment.url
    assert 40000 < fragment.url_expires - time.time() <= 43200


def test_no_right_to_sign_gives_no_url_but_a_failing_iam_is_an_error(keyless):
    fragment = write(keyless.new_url())
    at_iam(keyless, lambda: Reply(403))
    assert signed([fragment] * 40, 60) == [fragment] * 40
    at_iam(keyless, lambda: Reply(429))
    with pytest.raises(StoreError, match="overloaded"):
        signed([fragment], 60)


@pytest.mark.parametrize("cut_after", [None, 400_000])
def test_a_large_encoded_file_comes_with_no_length(gcs, cut_after):
    data, url = random.Random(1).randbytes(6 * LARGE_BYTES), gcs.new_url()
    codec = Codec.GZIP_OFFLOAD_DECOMPRESSION
    fragment = write_fragment(url, "large", 0, len(data), codec, "", lambda: [data])
    store = open_store(url)
    stored = b"".join(store.get(fragment.path))
    assert len(stored) == fragment.stored_size
    for start in (1, len(stored) - 1, len(stored)):
        assert b"".join(store.get(fragment.path, start)) == stored[start:]
    for signed_url in (None, signed([fragment], 60)[0].url):
        cuts = iter([cut_after])
        gcs.script = lambda it, cuts=cuts: dataclasses.replace(
            gcs.answer(it), cut_after=next(cuts, None)
        )
        assert b"".join(read_fragment(fragment, signed_url=signed_url)) == data


def test_the_stand_in_refuses_what_google_does(gcs):
    data, url = random.Random(1).randbytes(2 * LARGE_BYTES), gcs.new_url()
    open_store(url).put("a", [data], gzip_encoded=True)
    options = {"allow_http": True, "default_headers": {"Accept-Encoding": "gzip"}}
    plain = GCSStore(gcs.bucket, config={"base_url": gcs.endpoint}, client_options=options)
    with pytest.raises(obstore.exceptions.GenericError, match="Content-Length"):
        obstore.get(plain, f"{parse_address(url).folder}a")
    fragment = write(url)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_module.GcsStore, "_url_of", lambda store, path: bare(gcs, url, path))
        [wrong] = signed([fragment], 60)
    with pytest.raises(StoreError, match="SignatureDoesNotMatch"):
        by_url(wrong)


def bare(server, url, path):
    return f"{server.endpoint}/{server.bucket}/{parse_address(url).folder}{path}"
