"""A spec cannot make a broker write or connect where its operator did not allow."""

import asyncio
import contextlib
import random
import re
import socket
from pathlib import Path

import pytest

from newsreel import ForbiddenError, Fragment, FragmentSpec, JournalSpec
from newsreel.client.journals import JournalClient, source_of
from newsreel.model.errors import InvalidInputError, InvalidSpecError, StoreError, UnavailableError
from newsreel.store.fragments import read_fragment
from newsreel.store.policy import StorePolicy
from newsreel.store.urls import local_folder
from newsreel.testing import BrokerProcess, eventually
from newsreel.testing.security import Secrets
from newsreel.wire import messages as wire
from tests.support.journals import make_journal, read_all, spool_files, stored_bytes
from tests.support.s3_server import S3Server

OWN = "s3://own/news/"
POLICY = StorePolicy(OWN, ["s3://lake/a/?endpoint=http://127.0.0.1:9, gs://open/", "/srv/lake"])


@pytest.mark.parametrize(
    "url",
    [
        OWN,
        "s3://own/news",
        "s3://lake/a/b/?endpoint=http://127.0.0.1:9/&storageclass=STANDARD_IA",
        "gs://open/deep/er/?find=a&replace=b",
        "file:///srv/lake/team/",
        "file:///srv/other/../lake/",
    ],
)
def test_stores_that_are_allowed(url):
    assert POLICY.check(url) is None


@pytest.mark.parametrize(
    "url",
    [
        "s3://own/",
        "s3://own/news/deeper/",
        "s3://own/news/?endpoint=http://127.0.0.1:9",
        "s3://lake/a/",
        "s3://lake/ab/?endpoint=http://127.0.0.1:9",
        "s3://lake2/a/?endpoint=http://127.0.0.1:9",
        "s3://lake/a/?endpoint=http://127.0.0.1:99",
        "s3://lake/a/?endpoint=http://127.0.0.1:9&profile=admin",
        "s3://lake/a/?endpoint=http://127.0.0.1:9&acl=public-read",
        "s3://lake/a/?endpoint=http://127.0.0.1:9&region=elsewhere.invalid/",
        "s3://lake/a/../b/?endpoint=http://127.0.0.1:9",
        "s3://lake/a/%2e%2e/b/?endpoint=http://127.0.0.1:9",
        "gs://open/?endpoint=http://127.0.0.1:9",
        "s3://open/",
        "hdfs://127.0.0.1:9/srv/lake/",
        "file:///srv/lakeside/",
        "file:///srv/lake/../",
        "file:///srv/lake/%2E%2E/other/",
    ],
)
def test_stores_that_are_not(url):
    with pytest.raises((StoreError, InvalidInputError)):
        POLICY.check(url)


def test_no_file_url_leaves_the_root(tmp_path):
    rng, policy = random.Random(0), StorePolicy(OWN, file_root=tmp_path)
    parts = ["..", ".", "", "a", "%2e%2e", "%2F", "..%2f..", "%252e%252e", "~", str(tmp_path)]
    for _ in range(500):
        url = policy.resolve("file:///" + "/".join(rng.choices(parts, k=rng.randint(0, 6))))
        assert local_folder(url).resolve().is_relative_to(tmp_path.resolve())
        assert policy.resolve(policy.as_in_a_spec(url)) == url


async def test_a_broker_does_not_connect_to_an_endpoint_that_a_spec_names(admin):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.setblocking(False)
        url = f"s3://bucket/?endpoint=http://127.0.0.1:{mock.getsockname()[1]}"
        with pytest.raises(InvalidSpecError, match="--allow-store"):
            await make_journal(admin, fragment={"stores": [url]})
        with pytest.raises(StoreError, match="--allow-store"):
            await admin.restore(url)
        assert "--allow-store" in await admin.check_store(url)
        with pytest.raises(BlockingIOError):
            mock.accept()


async def test_files_stay_under_the_root_whatever_names_them(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    root.mkdir()
    outside.mkdir()
    (root / "link").symlink_to(outside)
    rooted = [f"--file-root={root}"]
    with BrokerProcess(tmp_path / "data", args=rooted, allow_stores=()) as broker:
        async with JournalClient(broker.url) as client:
            for url, folder in {"file:///": root, "file:///../../b/": root / "b"}.items():
                name = await make_journal(client, fragment={"stores": [url]})
                await client.append(name, b"kept")
                await client.flush(name)
                assert stored_bytes(folder, name) == b"kept"
                assert (await client.journal(name)).spec.fragment.stores == (url,)
            for escaping, fragment in [
                ("aaaa/store", {"stores": ["file:///link/"]}),
                ("link/name", {"stores": ["file:///"]}),
                ("aaaa/link", {"stores": ["file:///?find=aaaa&replace=link"]}),
                ("aaaa/dots", {"stores": ["file:///?find=aaaa&replace=../outside"]}),
                ("aaaa/root", {"stores": [f"file:///?find=aaaa&replace={outside}"]}),
                ("aaaa/template", {"stores": ["file:///"], "path_postfix_template": "../../../x"}),
            ]:
                with pytest.raises((StoreError, InvalidInputError), match=r"link|path"):  # noqa: PT012
                    await client.apply(JournalSpec(escaping, fragment=FragmentSpec(**fragment)))
                    await impatiently(broker, lambda one, name=escaping: one.append(name, b"out"))
            assert list(outside.iterdir()) == []
        assert broker.terminate() == 0

        # The store alone says where the root was.
        async with JournalClient(Path(broker.store).as_uri()) as bucket:
            assert await read_all(bucket, name) == b"kept"

        with BrokerProcess(
            tmp_path / "heir", store=broker.store, args=rooted, allow_stores=()
        ) as heir:
            async with JournalClient(heir.url) as client:
                await client.restore(selector=f"name={name}")
                assert (await client.journal(name)).stores == (f"{folder.as_uri()}/",)
                assert await read_all(client, name, end=4) == b"kept"

        # A spec that was allowed when it was applied is judged again when it is used.
        heir.args = []
        with heir, pytest.raises(StoreError, match="--file-root or --allow-store"):
            await impatiently(heir, lambda one: read_all(one, name))


async def test_a_signed_url_ends_with_the_token_that_asked_for_it(tmp_path):
    secrets, content = Secrets(tmp_path / "secrets", tls=False), bytes(1 << 19)
    with S3Server(tmp_path / "s3") as s3:
        allowed = s3.new_url()
        options = {"secrets": secrets, "allow_stores": [allowed], "env": s3.environment}
        with BrokerProcess(tmp_path / "data", **options) as broker:
            credentials = secrets.credentials(secrets.token(seconds=300))
            async with JournalClient(broker.url, credentials=credentials) as client:
                name = await make_journal(
                    client, fragment={"stores": [allowed.replace("/?", "/a/?")]}
                )
                await client.append(name, content)
                await client.flush(name)
                [listed] = await client.fragments(name, sign=86400)
                link = await source_of(client).links.get(broker.url)
                read = wire.Read(0, name, 0, len(content), False, 1 << 20, delegate=True)
                # The spool serves the read until it has been freed.
                await client.suspend(name)
                await eventually(lambda: not spool_files(broker))
                [delegated] = await link.call(read, list[Fragment])
        for fragment in (listed, delegated):
            assert b"".join(read_fragment(fragment, signed_url=fragment.url)) == content
            assert 0 < int(re.search(r"X-Amz-Expires=(\d+)", fragment.url)[1]) <= 301


async def impatiently(broker, operation):
    """Clients retry a store's failure until their timeout, which a slow broker may also meet."""
    async with JournalClient(broker.url, timeout=0.1) as client, asyncio.timeout(60):
        while True:
            with contextlib.suppress(UnavailableError):
                return await operation(client)


async def test_a_token_for_some_journals_writes_no_trial_file(admin, client_with, secrets, mine):
    await admin.apply(JournalSpec(mine))
    [store] = (await admin.journal(mine)).stores
    reader = client_with(secrets.token("read", f"name={mine}"))
    assert await reader.check_store(store) == ""
    with pytest.raises(ForbiddenError, match="trial file"):
        await reader.check_store(store, delete_under="theirs/")
    assert await admin.check_store(store, delete_under="theirs/") == ""
