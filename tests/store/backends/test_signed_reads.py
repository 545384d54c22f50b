"""Real brokers that sign with a role, or through IAM."""

import itertools
import json
import random
import time
from urllib.parse import parse_qsl

import newsreel
from newsreel import Codec, FragmentSpec, JournalSpec
from newsreel.client.blocking import BlockingJournalClient
from newsreel.spark.source.journal_bytes import JournalBytes
from newsreel.store.fragments import write_fragment
from newsreel.testing import BrokerProcess, wait_until
from tests.support.scripted_http import Reply, ScriptedServer, forward

FILES, FILE_BYTES = 12, 300_000
CONTENT = random.Random(0).randbytes(FILES * FILE_BYTES)


class Sessions:
    """A role's credential service, and S3 as it treats a URL whose session has ended."""

    def __init__(self, s3):
        self._s3 = s3
        self._numbers = itertools.count(1)
        self._ended = 0
        self.downloads = []
        self.end_after = None

    def end(self):
        self._ended = next(self._numbers)

    def __call__(self, request):
        path, _, query = request.target.partition("?")
        if path == "/role":
            # So short that each signing begins another.
            end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 200))
            keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": str(next(self._numbers))}
            return Reply(200, json.dumps(keys | {"Expiration": end}).encode())
        if session := dict(parse_qsl(query)).get("X-Amz-Security-Token"):
            if int(session) < self._ended:
                return Reply(400, b"<Error><Code>ExpiredToken</Code></Error>")
            self.downloads.append((path, session))
            if len(self.downloads) == self.end_after:
                self.end()
            request.target = path
        for name in ("authorization", "x-amz-security-token"):
            request.headers.pop(name, None)
        return forward(request, self._s3.port)


def follow(client, url):
    client.apply(JournalSpec("news", fragment=FragmentSpec(stores=[url]), flags="O_RDONLY"))


def test_reads_get_fresh_urls_when_a_roles_session_ends(s3_server, tmp_path, monkeypatch):
    s3_server.make_public_bucket("roles")
    sessions = Sessions(s3_server)
    with ScriptedServer(sessions) as door:
        url = s3_server.new_url(bucket="roles", endpoint=door.endpoint)
        with monkeypatch.context() as patch:
            patch.setenv("AWS_SKIP_SIGNATURE", "true")
            for at in range(0, len(CONTENT), FILE_BYTES):
                data = [CONTENT[at : at + FILE_BYTES]]
                write_fragment(url, "news", at, at + FILE_BYTES, Codec.NONE, "", data.copy)
        role = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{door.endpoint}/role"}
        with (
            BrokerProcess(tmp_path / "data", env=role) as broker,
            BlockingJournalClient(broker.url) as client,
        ):
            follow(client, url)
            planned = client.fragments("news", sign=3600)
            assert all(0 < file.url_expires - time.time() <= 200 for file in planned)
            sessions.end()
            # A Spark task that starts after the URLs of its plan have ended.
            task = JournalBytes(client, "news", planned)
            assert b"".join(task.read(0, len(CONTENT))) == CONTENT
            assert len(sessions.downloads) == FILES

            sessions.downloads, sessions.end_after = [], 5
            assert b"".join(chunk.data for chunk in client.read("news", 0)) == CONTENT
            paths, used = map(set, zip(*sessions.downloads, strict=True))
            assert (len(paths), len(used)) == (FILES, 2)


def test_a_listing_that_takes_long_to_sign_comes_whole(gcs_server, tmp_path, monkeypatch):
    """A call signs for two seconds, sixteen at once, so these take more than one."""
    url, count, signings = gcs_server.new_url(), 56, []

    def answer(request):
        if request.target.endswith(":signBlob"):
            signings.append(request)
            time.sleep(0.7)
        return gcs_server.answer(request)

    monkeypatch.setattr(gcs_server, "script", answer)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with gcs_server.federated(impersonating=True) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        for at in range(count):
            write_fragment(url, "news", at, at + 1, Codec.NONE, "", lambda: [b"."])
        with BrokerProcess(tmp_path / "data", args=["--store", url], env=environment) as broker:
            with newsreel.connect(broker.url) as client:
                follow(client, url)
            for source in (broker.url, url):
                signings.clear()
                with newsreel.connect(source) as client:
                    wait_until(client.journals, what="the journal's note")
                    files = client.fragments("news", sign=60)
                assert [file.begin for file in files if file.url] == list(range(count))
                assert len(signings) == count
