"""A real broker whose bucket is missing, misnamed or failing."""

import json

import pytest

import newsreel
from newsreel import FragmentSpec, InvalidInputError, JournalSpec, StoreError
from newsreel.testing import wait_until
from newsreel.testing.process import StartError
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY
from tests.support.scripted_http import Reply, ScriptedServer, forward
from tests.system.buckets.history import read

WRONG_KEY = "wrong-but-still-secret"


def assert_no_secret(*texts):
    for secret in (SECRET_KEY, WRONG_KEY, ACCESS_KEY, "Signature="):
        assert not any(secret in text for text in texts)


def test_a_missing_bucket_shows_in_listings(client, s3, s3_broker, name, command):
    store = s3.new_url(bucket="no-such-bucket")
    client.apply(JournalSpec(name, fragment=FragmentSpec(stores=[store])), JournalSpec(f"{name}2"))
    try:
        printed = command(client.url, "journals", "list", name, f"{name}2")
        assert ["store-failing" in line for line in printed.out.splitlines()[1:]] == [True, False]
        listed = json.loads(command(client.url, "journals", "list", name, "-o", "json").out)
        with pytest.raises(StoreError) as refused:
            client.append(name, b"x")
        alone = command(store, "journals", "list", fails=True).err
        checked = command(client.url, "journals", "verify", name, fails=True).out
        for text in (
            printed.err,
            listed["store_errors"][store],
            str(refused.value),
            alone,
            checked,
        ):
            assert "s3://no-such-bucket/" in text
            assert "NoSuchBucket" in text
            assert_no_secret(text, s3_broker.output())
    finally:
        client.delete(name)


def test_wrong_credentials(s3, serve, command, monkeypatch):
    store = s3.new_url()
    with pytest.raises(StartError) as refused:
        serve(store, env={"AWS_SECRET_ACCESS_KEY": WRONG_KEY}).start()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", WRONG_KEY)
    for text in (str(refused.value), command(store, "journals", "list", fails=True).err):
        assert store in text
        assert "credentials" in text
        assert_no_secret(text)


@pytest.mark.parametrize(
    ("plan", "complaint"),
    [
        ({"stores": "s3://lake/?endpoint=ENDPOINT&regoin=x"}, "Did you mean 'region'"),
        ({"stores": f"s3://lake/?endpoint=ENDPOINT&secret={WRONG_KEY}"}, "no option 'secret'"),
        ({"stores": f"s3://me:{WRONG_KEY}@lake/?endpoint=ENDPOINT"}, "credentials in the env"),
        ({"path_postfix_template": "{{ .Spool.Begun }}"}, "Did you mean '.Spool.Begin'"),
        ({"path_postfix_template": "../up"}, "template"),
    ],
)
def test_a_bad_store_or_template_is_refused(client, s3, s3_broker, name, plan, complaint):
    plan = {key: value.replace("ENDPOINT", s3.endpoint) for key, value in plan.items()}
    with pytest.raises(InvalidInputError, match=complaint) as refused:
        client.apply(JournalSpec(name, fragment=FragmentSpec(**plan)))
    assert_no_secret(str(refused.value), s3_broker.output())
    assert client.journals(f"name={name}") == []


class Outage:
    """Stands between a broker and the S3 server."""

    def __init__(self, port):
        self.port = port
        self.reply = None

    def begin(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>{ACCESS_KEY} {SECRET_KEY}</Message></Error>"
        self.reply = Reply(status, body.encode())

    def __call__(self, request):
        return self.reply or forward(request, self.port)


def append_until_refused(client, acknowledged):
    for number in range(1000):
        data = b"%0999d\n" % (len(acknowledged) + number)
        try:
            client.append("rides", data)
        except StoreError as error:
            return str(error)
        acknowledged += data
    pytest.fail("appends were never refused")


def accepts(client, acknowledged):
    try:
        client.append("rides", b"resumed\n")
    except StoreError:
        return False
    acknowledged += b"resumed\n"
    return True


@pytest.mark.parametrize(
    ("status", "code"), [(403, "ExpiredToken"), (404, "NoSuchBucket"), (503, "SlowDown")]
)
def test_an_outage_and_then_sigterm_lose_nothing(s3, serve, verify, status, code):
    outage = Outage(s3.port)
    acknowledged = bytearray(b"first\n")
    with ScriptedServer(outage) as door:
        store = s3.new_url(endpoint=door.endpoint)
        with serve(store, "--max-unstored", "16KiB", "--drain-timeout", "1s") as broker:
            # A store that is overloaded is waited for before it counts as failing.
            with newsreel.connect(broker.url, timeout=90) as client:
                client.apply(JournalSpec("rides"))
                client.append("rides", bytes(acknowledged))
                outage.begin(status, code)
                refusal = append_until_refused(client, acknowledged)
                assert "takes no appends" in refusal
                assert store in refusal
                assert str(status) in refusal
                assert 16 << 10 <= len(acknowledged) < 18 << 10
                if status == 403:
                    outage.reply = None
                    wait_until(lambda: accepts(client, acknowledged), what="uploads to resume")
                    outage.begin(status, code)
                    append_until_refused(client, acknowledged)
            assert broker.terminate(timeout=30) == 1
            assert_no_secret(refusal, broker.output())
            outage.reply = None
            broker.args[-1] = "1m"  # This time the drain must get to its end.
            assert broker.start().terminate() == 0
        with newsreel.connect(store) as bucket:
            assert read(bucket, "rides") == acknowledged
        assert verify(store, "rides") == []


def test_a_store_that_fails_to_list_is_not_taken_for_one_without_history(client, s3, name):
    def door(request):
        if failing and "list-type" in request.target:
            return Reply(200, b"<ListBucketResult/>", cut_after=3)
        return forward(request, s3.port)

    failing = False
    with ScriptedServer(door) as server:
        plan = FragmentSpec(stores=[s3.new_url(endpoint=server.endpoint)])
        client.apply(JournalSpec(name, fragment=plan))
        client.append(name, b"history")
        client.flush(name)
        failing = True
        with pytest.raises(StoreError, match="cannot list"):
            client.apply(JournalSpec(name))
        failing = False
        assert client.journal(name).spec.fragment.stores == plan.stores
        client.delete(name)


@pytest.mark.long
def test_a_subscription_goes_on_while_a_new_primary_cannot_count_its_records(s3, serve):
    outage = Outage(s3.port)
    with ScriptedServer(outage) as door, serve(s3.new_url(endpoint=door.endpoint)) as broker:
        with newsreel.connect(broker.url) as client:
            client.apply(JournalSpec("rides"))
            client.append("rides", b"0\n")
            client.flush("rides")
            broker.kill()
            broker.start()
            client.append("rides", b"1\n")
        outage.begin(503, "SlowDown")
        with newsreel.connect(broker.url, timeout=2) as client:
            live = client.subscribe("name=rides", start="head")
            client.append("rides", b"2\n")
            message = next(live)
            # It may have counted before the outage.
            assert (message.value, message.number) in ((2, None), (2, 2))
            assert message.time is not None
        outage.reply = None
        with newsreel.connect(broker.url) as client:
            client.append("rides", b"3\n")
            message = next(client.subscribe("name=rides", start=live.position()))
            assert (message.value, message.number) == (3, 3)
