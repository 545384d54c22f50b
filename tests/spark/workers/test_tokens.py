"""Spark against a broker that wants TLS and a token."""

import dataclasses
import errno
import pickle
import re
import socket
import time
from multiprocessing.connection import Listener

import pyarrow as pa
import pytest

import newsreel.spark
from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.selector import Selector, parse_selector
from newsreel.spark.errors import SparkError
from newsreel.spark.options import SinkOptions
from newsreel.spark.sink.destination import Destination
from newsreel.spark.sink.writers import FrameWriter, StreamWriter
from newsreel.spark.workers import grants
from newsreel.spark.workers.connections import Brokers, brokers_at, client_for, serve
from newsreel.spark.workers.driver import Driver
from newsreel.testing import BrokerProcess, wait_until
from newsreel.testing.security import Secrets
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.scopes import table_terms
from newsreel.wire.auth.tokens import CLIENT, Capability, Claims, Keys, unverified_claims
from tests.spark.sink.test_writing import COLUMNS
from tests.spark.support import alter_table, ids, lines, make_table, read_table
from tests.support.journals import append_unchecked


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="module")
def secured(secrets, tmp_path_factory):
    with (
        BrokerProcess(tmp_path_factory.mktemp("secured") / "data", secrets=secrets) as broker,
        BlockingJournalClient(broker.url, credentials=secrets.credentials()) as client,
    ):
        yield client


@pytest.fixture
def own(spark, client):
    yield spark
    newsreel.spark.register(spark, client.url)


def tokens_in(pickled):
    """The claims of each token in it. Tokens are in base64, and so begin alike."""
    found = set(re.findall(rb"eyJ[\w-]+\.eyJ[\w-]+\.[\w-]{43}", pickled))
    return [unverified_claims(token.decode()) for token in found]


def rights_in(pickled):
    claims = tokens_in(pickled)
    assert all(one.seconds_left <= 600 for one in claims)
    return {(",".join(one.capabilities.names), str(one.selector)) for one in claims}


def as_sent_to_executors(frame):
    """The code and the partitions of its tasks, as the JVM serialises them."""
    serialize = frame.sparkSession._jvm.org.apache.commons.lang3.SerializationUtils.serialize
    rdd = frame._jdf.queryExecution().toRdd()
    return b"".join(bytes(serialize(each)) for each in (rdd, *rdd.partitions()))


def test_tasks_carry_only_a_short_token_for_their_own_table(own, secrets, secured, name):
    """The JVM was started without keys, so its workers cannot have them from their environment."""
    [journal] = make_table(secured, name)
    secured.append(journal, lines([1, 2]))
    signing = Credentials(auth_keys=secrets.key, ca_file=secrets.ca_file)
    url = newsreel.spark.register(own, secured.url, credentials=signing)
    for frame in (newsreel.spark.table(own, name), own.read.format("newsreel").load(name)):
        sent = as_sent_to_executors(frame)
        assert rights_in(sent) == {("read", f"table={name}")}
        assert secrets.key.encode() not in sent
        assert ids(frame.collect()) == [1, 2]

    options = SinkOptions.parse({"table": name}, url)
    rows = ("append", f"table={name}")
    logs = ("apply,append", f"name:prefix=newsreel-spark/sinks/{name}/queries/")
    assert rights_in(pickle.dumps(FrameWriter(options, frame.schema, False))) == {rows}
    assert rights_in(pickle.dumps(StreamWriter(options, frame.schema, False))) == {rows, logs}
    assert not tokens_in(pickle.dumps(brokers_at(url)))


def test_a_task_finds_new_partitions_with_its_own_token(secrets, secured, name):
    make_table(secured, name, key="id")
    url = Brokers(secured.url, secrets.credentials())
    plan = Destination.open(SinkOptions.parse({"table": name}, url), COLUMNS)
    journals = alter_table(secured, name, 3)
    claims = Claims(Capability.APPEND, parse_selector(f"table={name}"), time.time() + 600)
    limited = Brokers(secured.url, secrets.credentials(Keys(secrets.key).sign(claims)))
    task = dataclasses.replace(plan, options=SinkOptions.parse({"table": name}, limited))
    written, _ = task.write([pa.record_batch({"id": range(30)})])
    assert [each.journal for each in written] == journals


def test_queries_outlast_their_tasks_tokens(own, secrets, secured, name, tmp_path, monkeypatch):
    """The driver's own token is one that the manual gives for this, and no wider."""
    monkeypatch.setattr(grants, "TOKEN_SECONDS", 4)
    [journal] = make_table(secured, name)
    secured.append(journal, lines([1, 2]))
    covered = Selector(tuple(table_terms(f"{name}_out")))
    token = Keys(secrets.key).sign(Claims(CLIENT, covered, time.time() + 3600, reads=(f"{name}/",)))
    newsreel.spark.register(own, secured.url, credentials=secrets.credentials(token))
    early = newsreel.spark.table(own, name)
    [first] = tokens_in(as_sent_to_executors(early))
    assert (first.capabilities, first.reads) == (Capability.READ, (f"{name}/",))

    def slowly(batches):
        for batch in batches:
            yield batch.slice(0, 1)
            time.sleep(5)  # The time that must pass is what is tested.
            yield batch.slice(1)

    stream = own.readStream.format("newsreel").load(name).mapInArrow(slowly, "id long")
    writer = stream.writeStream.format("newsreel").option("checkpointLocation", str(tmp_path))
    writer.trigger(availableNow=True).start(f"{name}_out").awaitTermination()
    assert not first.seconds_left
    early.write.format("newsreel").mode("append").save(f"{name}_out")
    assert ids(read_table(secured, f"{name}_out")) == [1, 1, 2, 2]


@pytest.mark.long
def test_a_pipelines_tasks_write_rows_and_dead_letters(
    own, run, secrets, secured, name, monkeypatch
):
    [journal] = make_table(secured, name)
    append_unchecked(secured, journal, lines([1]) + b"{\n")
    covered = Selector((*table_terms(f"{name}out"), *table_terms(f"{name}dead")))
    token = Keys(secrets.key).sign(Claims(CLIENT, covered, time.time() + 3600, reads=(f"{name}/",)))
    for variable, value in {"NEWSREEL_BROKER": secured.url, **secrets.client_env(token)}.items():
        monkeypatch.setenv(variable, value)
    newsreel.spark.register(own, secured.url)
    run('"@out": {sql: SELECT id FROM @, dead_letters: "@dead"}')
    assert ids(read_table(secured, f"{name}out")) == [1]
    assert [row["record"].strip() for row in read_table(secured, f"{name}dead")] == ["{"]


def test_the_driver_renews_a_token_only_for_its_ticket(spark, secrets, secured):
    scope = grants.Scope(Capability.READ, "table=rides")
    grant = grants.issue(spark.sparkContext, secured.url, secrets.credentials(), scope)
    late = dataclasses.replace(grant, token=secrets.token(seconds=-1), renew_at=0)
    assert late() == grant.token
    with socket.create_connection(grant.driver) as overheard:
        overheard.sendall(grants._name_of(grant.ticket))
        answer = overheard.makefile("rb").read()
    assert len(answer) > len(grant.token)
    assert not tokens_in(answer)
    with pytest.raises(SparkError, match=f"has expired, .* port {grant.driver[1]}, gave no new"):
        dataclasses.replace(late, ticket=bytes(32))()
    assert dataclasses.replace(grant, ticket=bytes(32), renew_at=0)() == grant.token
    assert grant.token not in repr(grant)


def test_the_planning_process_gets_newer_tokens(secrets, secured, tmp_path):
    file = tmp_path / "token"
    file.write_text(secrets.token(seconds=-1))
    credentials = Credentials(token_file=file, ca_file=secrets.ca_file)
    sent = pickle.dumps(serve(None, secured.url, credentials))
    file.write_text(newer := secrets.token())
    wait_until(lambda: credentials.bearer() == newer)
    assert client_for(pickle.loads(sent)).brokers()


def test_the_driver_answers_again_after_it_ran_out_of_files(monkeypatch):
    accept, faults = Listener.accept, [OSError(errno.EMFILE, "Too many open files")]

    def failing_once(listener):
        if faults:
            raise faults.pop()
        return accept(listener)

    monkeypatch.setattr(Listener, "accept", failing_once)
    driver = Driver.serve(None, lambda: "token")
    # The first may meet an `accept` that was waiting already.
    assert (driver.access(), driver.access(), faults) == ("token", "token", [])


def test_registrations_share_a_socket_and_keep_their_own_tokens():
    first, second = Driver.serve(None, lambda: "one"), Driver.serve(None, lambda: "two")
    assert (first.address, first.access(), second.access()) == (second.address, "one", "two")
