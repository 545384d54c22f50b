"""Tokens expire and keys change while connections stay open."""

import asyncio
import contextlib

import pytest

from newsreel.cli.keys import write_secret
from newsreel.client.journals import JournalClient, source_of
from newsreel.gateway.port.security import Security
from newsreel.model.errors import (
    InvalidInputError,
    NewsreelError,
    UnauthenticatedError,
    UnavailableError,
)
from newsreel.server.broker import BrokerConfig, run_broker
from newsreel.testing import Cluster, eventually
from newsreel.testing.security import Secrets
from newsreel.wire import messages as wire
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import Keys, new_key
from newsreel.wire.link import Bearer, Link
from tests.support.journals import Load, make_journal, read_all


async def accepted_for_a_moment(client_with, secrets, use):
    """A client whose token is about to expire, however slow the machine is."""
    seconds = 1
    while True:
        with contextlib.suppress(UnauthenticatedError):
            client = client_with(secrets.token(seconds=seconds))
            return client, await use(client)
        seconds *= 2


async def test_expiry_ends_tails_and_appends_with_none_in_doubt(client_with, secrets, admin):
    name = await make_journal(admin)
    await admin.append(name, b"first")

    async def begin(client):
        tail = client.read(name, 0, follow=True)
        await anext(tail)
        return tail

    client, tail = await accepted_for_a_moment(client_with, secrets, begin)
    appends = []
    while not any(append.done() and append.exception() for append in appends[-50:]):
        appends.append(client.submit(name, b"x"))
        await asyncio.sleep(0.002)
    outcomes = await asyncio.gather(*appends, return_exceptions=True)
    refused = [one for one in outcomes if isinstance(one, Exception)]
    assert {type(error) for error in refused} == {UnauthenticatedError}
    assert "expired" in str(refused[0])
    assert await read_all(admin, name) == b"first" + b"x" * (len(outcomes) - len(refused))
    with pytest.raises(UnauthenticatedError, match="expired"):
        async for _ in tail:
            pass


async def test_a_function_renews_the_token_under_load(client_with, secrets, admin):
    issued = []

    def issue():
        issued.append(secrets.token(seconds=1 if issued else 4))
        return issued[-1]

    client, name = client_with(issue), await make_journal(admin)
    async with Load(client, [name]) as load:
        await eventually(lambda: len(issued) > 3 and has_expired(secrets, issued[0]))
        await load.progress()
    await load.check(client)


def has_expired(secrets, token):
    try:
        return not Keys(secrets.key).verify(token)
    except UnauthenticatedError:
        return True


async def test_a_token_that_comes_late_loses_and_repeats_nothing(secured, secrets, admin, tmp_path):
    name, file = await make_journal(admin), tmp_path / "token"
    write_secret(file, secrets.token())
    credentials = Credentials(token_file=file, ca_file=secrets.ca_file)
    async with JournalClient(secured.url, credentials=credentials) as client:
        async with Load(client, [name]) as load:
            tail = asyncio.ensure_future(read_all(client, name, end=1 << 40, follow=True))
            seconds = 1
            [link] = source_of(client).links._links.values()
            # The broker keeps the last token if it finds this one expired already.
            while not link._lapsed:
                write_secret(file, secrets.token(seconds=seconds))
                with contextlib.suppress(TimeoutError):
                    await eventually(lambda: link._lapsed, timeout=seconds + 3)
                seconds *= 2
            write_secret(file, secrets.token())
            await load.progress(100)
        assert not tail.done()
        tail.cancel()
        await load.check(client)


@pytest.mark.long
async def test_a_cluster_under_mutual_tls_rotates_its_key_while_it_takes_appends(tmp_path):
    secrets = Secrets(tmp_path / "secrets", mutual=True)
    old, new, token_file = secrets.key, new_key(), tmp_path / "token"
    old_token = secrets.token()
    write_secret(token_file, old_token)
    files = {name: getattr(secrets, name) for name in ("ca_file", "cert_file", "key_file")}

    async def verdicts(token):
        async def accepts(url):
            async with JournalClient(url, credentials=secrets.credentials(token)) as client:
                with contextlib.suppress(UnauthenticatedError):
                    return bool(await client.brokers())
            return False

        return {await accepts(broker.url) for broker in cluster.brokers}

    async def until(token, verdict):
        async with asyncio.timeout(60):
            while await verdicts(token) != {verdict}:
                await load.progress()

    with Cluster(tmp_path, secrets=secrets) as cluster:
        async with (
            JournalClient(
                cluster.url, credentials=Credentials(token_file=token_file, **files)
            ) as one,
            JournalClient(cluster.url, credentials=secrets.credentials(old_token)) as outdated,
        ):
            names = [await make_journal(one, replication=3) for _ in range(3)]
            async with Load(one, names, pause=0.01) as load:
                tail = asyncio.ensure_future(read_all(outdated, names[0], follow=True))
                secrets.key = new
                write_secret(secrets.auth_keys_file, f"{old}\n{new}\n")
                await until(secrets.token(), True)
                write_secret(secrets.auth_keys_file, f"{new}\n{old}\n")
                write_secret(token_file, secrets.token())
                await load.progress(100)
                assert not tail.done()
                write_secret(secrets.auth_keys_file, f"{new}\n")
                await until(old_token, False)
                with pytest.raises(UnauthenticatedError, match="not signed"):
                    await tail
                await load.progress()
            await load.check(one)

        url, token = cluster.brokers[0].url, secrets.token()
        stranger = Secrets(tmp_path / "stranger", mutual=True)
        strangers = {"cert_file": stranger.cert_file, "key_file": stranger.key_file}
        for address, credentials, error, message in [
            (url, {"ca_file": secrets.ca_file}, UnavailableError, "--tls-cert-file"),
            (url, files | strangers, UnavailableError, "--tls-cert-file"),
            (url, files | {"ca_file": stranger.ca_file}, InvalidInputError, "not trusted"),
            (url.replace("https", "http"), files, InvalidInputError, "https://"),
        ]:
            with pytest.raises(error, match=message):
                await Link.connect(address, Bearer(Credentials(token=token, **credentials)))
        assert not [broker for broker in cluster.brokers if "Traceback" in broker.output()]


async def test_a_running_broker_takes_up_a_new_certificate_and_begins_to_demand_tokens(tmp_path):
    old, new = Secrets(tmp_path / "old"), Secrets(tmp_path / "new")
    write_secret(old.auth_keys_file, f"{old.key} AA==")
    security = Security(
        auth_keys_file=old.auth_keys_file, cert_file=old.cert_file, key_file=old.key_file
    )
    ready, stop = asyncio.Future(), asyncio.Event()
    config = BrokerConfig(data=tmp_path / "data", listen="127.0.0.1:0", security=security)
    node = asyncio.create_task(run_broker(config, stop, ready.set_result))
    url = await ready

    async def answer(credentials):
        try:
            with contextlib.closing(await Link.connect(url, Bearer(credentials))) as link:
                return len(await link.call(wire.ListBrokers(0), list))
        except NewsreelError as error:
            return type(error)

    # Half a change leaves the old certificate in force.
    old.cert_file.write_bytes(new.cert_file.read_bytes())
    write_secret(old.auth_keys_file, old.key)
    async with asyncio.timeout(60):
        while (outcome := await answer(old.credentials(""))) is not UnauthenticatedError:
            assert outcome == 1
        old.key_file.write_bytes(new.key_file.read_bytes())
        while (outcome := await answer(new.credentials(old.token()))) != 1:
            assert outcome is InvalidInputError
    stop.set()
    await node
