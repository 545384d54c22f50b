"""The Journal service where newsreel has more than Gazette, or must be safer."""

import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import grpc
import h2.connection
import pytest
from google.protobuf import descriptor_pb2
from msgspec.structs import replace

import newsreel
from newsreel.client.blocking import inner
from newsreel.client.journals import change_table
from newsreel.client.verify import verify
from newsreel.gateway.gazette.journals.specs import spec_from, spec_message
from newsreel.gateway.gazette.messages import protocol
from newsreel.gateway.gazette.routes import make_route, route_token
from newsreel.model.table_changes import Alteration
from newsreel.model.values import Journal, Peer
from newsreel.testing import BrokerProcess, wait_until
from newsreel.wire.messages import ChangeTable
from tests.gateway.gazette import descriptors
from tests.gateway.gazette.stubs import JournalStub, labels, named, status


def store_files(client, name, *contents):
    for content in contents:
        client.append(name, content)
        client.flush(name)
    return client.fragments(name)


def findings(client, name):
    [verdict] = inner(client).call(verify, [name])
    return [(one.kind, one.begin, one.end) for one in verdict.findings]


def test_the_saved_descriptors_are_those_of_the_proto_files():
    parse = descriptor_pb2.FileDescriptorSet.FromString
    assert parse(descriptors.SAVED.read_bytes()) == parse(descriptors.compile_protos())


def test_a_broker_loads_no_protobuf_until_it_is_called():
    program = (
        "import sys, newsreel.server.broker, newsreel.gateway.gazette.server; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"google.protobuf", "h2"} & set(loaded)


def test_our_own_fields_survive_an_edit(stub, client, name):
    ours = newsreel.JournalSpec(name, schema={"id": "long"}, sync=True, home=("local",))
    client.apply(ours)
    listed = stub.listed(name)
    listed.spec.fragment.length = 4096
    assert status(stub.upsert(listed.spec, listed.mod_revision)) == "OK"
    edited = replace(ours, fragment=replace(ours.fragment, length=4096))
    assert client.journal(name).spec == edited
    # It was listed with 3 replicas, which this one broker could not give it.
    assert (listed.spec.replication, status(stub.append(name, b"x"))) == (3, "OK")


def test_gazettes_specs_leave_a_tables_columns_and_their_history_alone(stub, client, name):
    table, schema = name.split("/")[1], {"id": "int", "city": "string", "note": "string"}
    client.apply(newsreel.JournalSpec(name, {"table": table, "key-column": "id"}, schema=schema))
    client.append(name, b'{"id":1,"city":"Oslo"}\n')
    stale = client.journal(name)
    watch = stub.List(selector=named(name), watch=True)
    next(watch), next(watch)
    step = Alteration(rename={"id": "number", "city": "town"}, drop=("note",))
    altered, _ = inner(client).call(change_table, ChangeTable(0, table, step, stale.table.stamp))
    [listed] = next(watch).journals
    watch.cancel()
    assert (
        listed.spec.labels
        == spec_message(client.journal(name)).labels
        != spec_message(stale).labels
    )
    # An edit that races with the change must not bring the dropped column back.
    assert spec_from(listed.spec, stale).schema is None

    listed.spec.fragment.length = 4096
    assert status(stub.upsert(listed.spec, listed.mod_revision)) == "OK"
    assert client.journal(name).table == altered
    added = name.replace("000", "001")
    assert status(stub.upsert({"name": added, "labels": labels(table=table)})) == "OK"
    grown = client.journal(added)
    assert grown.spec.schema == {"number": "int", "town": "string"}
    assert (grown.table.columns, grown.table.key) == (altered.columns, "number")
    assert (grown.table.partitions, len(grown.table.cuts)) == ((name, added), 1)
    with pytest.raises(grpc.RpcError, match="key-column is 'number'"):
        stub.upsert(spec_message(stale), -1)


def test_any_spec_is_the_same_after_a_round_trip():
    choose = random.Random(8).choice
    stores = ["s3://b", "s3://b/p?region=x", "hdfs://n:1/p/", "file://localhost/a b", "gs://b/p/"]
    for _ in range(300):
        fragment = newsreel.FragmentSpec(
            stores=[choose(stores) for _ in range(choose(range(3)))],
            retention=choose([0, 0.1, 1 / 3, 86400, 1e15]),
            flush_interval=choose([60, 60.000000001, 1e15]),
            compression_codec=choose(["NONE", "SNAPPY"]),
        )
        spec = newsreel.JournalSpec(
            choose(["a/bc", "newsreel-ingest/t"]),
            labels=choose([{}, {"bare": ""}, {"tag": ("é", "z"), "aa": "1"}]),
            replication=choose([None, 1, 3]),
            fragment=fragment,
            flags=choose(["O_RDWR", "O_RDONLY", "O_WRONLY"]),
            sync=choose([True, False]),
        )
        journal = Journal(spec, 1)
        shown = protocol.JournalSpec.FromString(spec_message(journal).SerializeToString())
        assert spec_from(shown, journal) == spec
        assert 0 < shown.fragment.retention.ToNanoseconds() < 2**63
        for url in map(urllib.parse.urlsplit, shown.fragment.stores):
            assert url.path.endswith("/")
            assert url.scheme in ("s3", "gs") if url.netloc else url.scheme == "file"


@pytest.mark.parametrize(("folder", "retention"), [("", 0), ("newsreel-ingest/", 60)])
def test_files_that_must_stay_are_listed_as_never_old_enough(stub, client, name, folder, retention):
    fragment = newsreel.FragmentSpec(retention=retention)
    client.apply(newsreel.JournalSpec(folder + name, fragment=fragment))
    assert stub.listed(folder + name).spec.fragment.retention.seconds > time.time()


def test_files_that_a_client_prunes_are_not_lost(stub, client, name, tmp_path):
    fragment = newsreel.FragmentSpec(stores=[tmp_path.as_uri()], retention="24h")
    client.apply(newsreel.JournalSpec(name, fragment=fragment))
    files = store_files(client, name, b"a", b"b", b"c", b"d")
    # The broker's own round of retention, once in five minutes, must be over.
    marker = newsreel.JournalSpec(f"{name}-marker", fragment=replace(fragment, retention=0.01))
    client.apply(marker)
    client.append(marker.name, b"x")
    client.flush(marker.name)
    wait_until(lambda: client.journal(marker.name).first)
    for file in (files[0], files[2]):
        os.utime(tmp_path / file.path, (0, time.time() - 86401))
    client.suspend(name)

    listed = [one.spec for one in stub.ListFragments(journal=name).fragments]
    for file, shown in zip(files, listed, strict=True):
        if time.time() - shown.mod_time >= 86400:
            (tmp_path / file.path).unlink()
    assert findings(client, name) == [("pruned", 0, 1), ("pruned", 2, 3)]
    assert [one.spec.begin for one in stub.ListFragments(journal=name).fragments] == [1, 3]
    assert stub.content(name) == b"bd"


def test_a_lost_range_fails_a_read_once_and_is_then_a_jump(stub, client, newsreel_broker, name):
    client.apply(newsreel.JournalSpec(name))
    files = store_files(client, name, b"aa", b"bb", b"cc", b"dd")
    for file in (files[1], files[3]):
        (newsreel_broker.store / file.path).unlink()

    def read(**options):
        frames = stub.Read(journal=name, **options)
        return [(one.offset, one.content or one.fragment.end or status(one)) for one in frames]

    at_head = "OFFSET_NOT_YET_AVAILABLE"
    client.suspend(name)
    for offset, lost in ((0, "2 to 4"), (6, "6 to 8")):
        with pytest.raises(grpc.RpcError, match=f"offsets {lost} of .* are lost") as failure:
            read(offset=offset)
        assert failure.value.code() == grpc.StatusCode.DATA_LOSS
    with JournalStub(newsreel_broker.url) as other, pytest.raises(grpc.RpcError, match="are lost"):
        other.content(name)
    body = json.dumps({"journal": name}).encode()
    with urllib.request.urlopen(f"{newsreel_broker.url}/v1/journals/read", body) as answer:
        assert json.loads(answer.readlines()[-1])["error"]["httpCode"] == 410
    assert read() == [(0, 2), (0, b"aa"), (4, 6), (4, b"cc"), (8, at_head)]
    assert read(offset=2, end_offset=3) == [(4, 6)]
    assert read(offset=6, end_offset=7, block=True) == [(7, at_head)]
    assert f"offsets 2 to 4 of {name!r} are lost" in newsreel_broker.output()


def test_a_stalled_call_delays_nobody_on_its_connection(stub, client, name):
    client.apply(newsreel.JournalSpec(name))
    client.append(name, bytes(30 << 20))
    stalled = [stub.Read(journal=name) for _ in range(4)]
    assert all(next(read).write_head for read in stalled)
    assert stub.append(name, *[bytes(1 << 20)] * 10).commit.end == 40 << 20
    assert stub.content(name, offset=(40 << 20) - 3) == bytes(3)
    for read in stalled:
        read.cancel()


def test_garbage_is_refused_and_not_logged(stub, newsreel_broker):
    generator, logged = random.Random(3), len(newsreel_broker.output())
    for method in ("Apply", "ListFragments", "FragmentStoreHealth"):
        with pytest.raises(grpc.RpcError, match="malformed"):
            getattr(stub, method)(b"\xff" + generator.randbytes(20))
    with pytest.raises(grpc.RpcError, match="before its request"):
        stub.Append(iter([]))
    compressing = stub.channel.unary_unary("/protocol.Journal/Apply")
    with pytest.raises(grpc.RpcError, match="uncompressed"):
        compressing(bytes(1000), compression=grpc.Compression.Gzip)
    address = urllib.parse.urlsplit(newsreel_broker.url)
    for _ in range(20):
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + generator.randbytes(200))
            connection.recv(1)
    assert status(stub.Apply()) == "OK"
    assert "Traceback" not in newsreel_broker.output()[logged:]


def test_calls_that_are_cancelled_at_once_give_back_their_window(newsreel_broker):
    address = urllib.parse.urlsplit(newsreel_broker.url)
    headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", "te": "trailers"}
    headers |= {":path": "/protocol.Journal/Append", "content-type": "application/grpc"}
    peer = h2.connection.H2Connection()
    peer.initiate_connection()
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        # More than one window's worth, so it would wait for ever if none came back.
        for _ in range(600):
            while peer.outbound_flow_control_window < 16384:
                received = connection.recv(1 << 16)
                assert received
                peer.receive_data(received)
            stream = peer.get_next_available_stream_id()
            peer.send_headers(stream, sorted(headers.items()))
            peer.send_data(stream, bytes(16384))
            peer.reset_stream(stream)
            connection.sendall(peer.data_to_send())


def test_a_broker_stops_cleanly_under_open_calls(tmp_path, name):
    with BrokerProcess(tmp_path / "broker") as broker, JournalStub(broker.url) as stub:
        stub.upsert({"name": name})
        stub.append(name, b"x")
        streams = [stub.Read(journal=name, block=True), stub.List(watch=True)]
        assert all(map(next, streams))
        assert broker.terminate() == 0
        for stream in streams:
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                list(stream)
    assert "Traceback" not in broker.output()


def test_a_route_is_in_gazettes_order_and_form():
    peers = [Peer("b1", "z", "http://b"), Peer("é-one", "a", "http://c"), Peer("m234", "z", "")]
    assert route_token(make_route(peers, "b1")) == (
        'members:<zone:"a" suffix:"\\303\\251-one" > members:<zone:"z" suffix:"m234" > '
        'members:<zone:"z" suffix:"newsreel/b1" > primary:2 '
        'endpoints:"http://c" endpoints:"" endpoints:"http://b"'
    )


def test_a_table_takes_whole_messages_that_fit_in_any_frames(stub, client, name):
    client.apply(newsreel.JournalSpec(name, {"table": name.split("/")[1]}, schema={"n": "int"}))
    assert stub.append(name, b'{"n"', b":1}\n").commit.end == 8
    for content in (b'{"n":2}', b'{"m":2}\n'):
        with pytest.raises(grpc.RpcError) as refusal:
            stub.append(name, b'{"n":1}\n', content)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert refusal.value.details().startswith("record 2 ")
    assert client.head(name).offset == 8
