"""Every command of the real gazctl against a cluster of ours. Each check is a function."""

import base64
import contextlib
import json
import random
import select
import shutil
import signal
import time
import urllib.request
from pathlib import Path

import pytest
from msgspec.structs import replace

import newsreel
from newsreel.client.blocking import inner
from newsreel.client.verify import verify
from newsreel.testing import wait_until
from newsreel.testing.consumer import ConsumerProcess

APPLICATION = f"{Path(__file__).with_name('tally.py')}:Tally"
SPECS = """\
name: {folder}/
replication: 3
labels:
  - {{name: app, value: {folder}}}
  - {{name: content-type, value: application/x-ndjson}}
fragment:
  length: 1048576
  compression_codec: {codec}
  stores: ["{store}"]
  refresh_interval: 10m
  path_postfix_template: date={{{{ .Spool.FirstAppendTime.Format "2006-01-02" }}}}
children:
"""


def create(world, folder, count=1, codec="SNAPPY"):
    """Journals made by gazctl, and their selector."""
    names = [f"{folder}/part-{number:03}" for number in range(count)]
    specs = SPECS.format(folder=folder, codec=codec, store=world.store)
    world.gazctl("journals", "apply", input=specs + "".join(f"  - name: {n}\n" for n in names))
    return names, f"app={folder}"


def edit(gazctl, kind, selector, substitution):
    editor = gazctl.home / "editor"
    editor.write_text(f"#!/bin/sh\nsed -i -e '{substitution}' \"$1\"\n")
    editor.chmod(0o755)
    gazctl.having(EDITOR=str(editor))(kind, "edit", "-l", selector)


def store_files(client, name, *contents):
    for content in contents:
        client.append(name, content)
        client.flush(name)


def read_exactly(process, size):
    got = b""
    while len(got) < size:
        assert select.select([process.stdout], [], [], 60)[0], f"gazctl printed only {got[-99:]}"
        piece = process.stdout.raw.read(size - len(got))
        assert piece, process.stderr.read()
        got += piece
    return got


def verdicts(client, names):
    return inner(client).call(verify, names)


def apply_and_list(world):
    gazctl, client = world.gazctl, world.client
    names, selector = create(world, "listed", 30)
    spec = client.journal(names[0]).spec
    assert (spec.replication, spec.fragment.stores) == (3, (world.store,))
    wait_until(lambda: all(len(one.route) == 3 for one in client.journals(selector)))
    [listing] = gazctl.json("journals", "list", "-l", selector)
    assert [one["spec"]["name"] for one in listing["journals"]] == names
    for one in listing["journals"]:
        assert sorted(one["route"]["endpoints"]) == sorted(world.cluster.url.split(","))
    table = gazctl("journals", "list", "-l", "prefix=listed/", "--primary", "--replicas", "--rf")
    assert all(name.encode() in table for name in names)
    assert b"broker-" in table

    saved = gazctl("journals", "list", "-l", selector, "-o", "yaml")
    gazctl("journals", "apply", input=saved.replace(b"1048576", b"2097152"))
    assert client.journal(names[7]).spec.fragment.length == 2097152
    gazctl("journals", "apply", input=saved, fails=True)
    assert "ETCD_TRANSACTION_FAILED" in gazctl.log
    saved = gazctl("journals", "list", "-l", selector, "-o", "yaml")
    gazctl("journals", "apply", input=b"delete: true\n" + saved)
    assert client.journals(selector) == []


def edit_keeps_our_fields(world):
    ours = newsreel.JournalSpec(
        "edited/part=000",
        labels={"app": "edited", "tag": ("a", "b"), "bare": ""},
        schema={"id": "long", "at": "timestamp"},
        sync=True,
        home=("a", "b"),
        fragment=newsreel.FragmentSpec(stores=(world.store,)),
    )
    world.client.apply(ours)
    edit(world.gazctl, "journals", "app=edited", "s/GZIP/ZSTANDARD/")
    edited = replace(ours, fragment=replace(ours.fragment, compression_codec="ZSTANDARD"))
    assert world.client.journal(ours.name).spec == edited
    saved = world.gazctl("journals", "list", "-l", "app=edited", "-o", "yaml")
    world.gazctl("journals", "apply", input=saved)
    assert world.client.journal(ours.name).spec == edited


def append_and_read(world):
    names, selector = create(world, "lines", 3)
    lines = [b'{"n": %d}\n' % number for number in range(60_000)]
    keyed = b"".join(b"key-%d\n%s" % (number, line) for number, line in enumerate(lines))
    world.gazctl("journals", "append", "-l", selector, "-f", "lines", "-m", "modulo", input=keyed)
    assert all(world.client.head(name).offset for name in names)
    world.client.flush(names[0])
    # With a cache it goes straight to a journal's brokers, and fetches stored files by URL.
    routed = world.gazctl.having(BROKER_CACHE_SIZE="10")
    for gazctl in (world.gazctl, routed):
        output = gazctl("journals", "read", "-l", selector)
        assert sorted(output.splitlines(keepends=True)) == sorted(lines)

    [name], selector = create(world, "blob")
    blob = random.Random(1).randbytes(9 << 20)
    offsets = ("--offsets", str(world.folder / "at"), "--offsets-out", str(world.folder / "at"))
    (world.folder / "at").write_text("{}")
    for gazctl, content in ((routed, blob), (world.gazctl, b"x")):
        gazctl("journals", "append", "-l", selector, "-f", "none", input=content)
        assert world.gazctl("journals", "read", "-l", selector, *offsets) == content
    assert b"".join(chunk.data for chunk in world.client.read(name)) == blob + b"x"


def read_every_codec_by_url(world):
    for codec in ("NONE", "GZIP", "ZSTANDARD", "SNAPPY", "GZIP_OFFLOAD_DECOMPRESSION"):
        [name], selector = create(world, codec.lower(), codec=codec)
        content = base64.encodebytes(random.Random(2).randbytes(1 << 20))
        store_files(world.client, name, content)
        routed = world.gazctl.having(BROKER_CACHE_SIZE="10", LOG_LEVEL="debug")
        assert routed("journals", "read", "-l", selector) == content
        assert "X-Amz-Signature" in routed.log


def blocking_read_through_a_failover(world):
    client, ([name], selector) = world.client, create(world, "tailed")
    client.append(name, b"old\n")
    with world.gazctl.start("journals", "read", "-l", selector, "--block") as tail:
        try:
            assert read_exactly(tail, 4) == b"old\n"
            world.gazctl("journals", "append", "-l", selector, "-f", "lines", input=b"new\n")
            assert read_exactly(tail, 4) == b"new\n"
            client.apply(newsreel.JournalSpec("tailed/late", labels={"app": "tailed"}))
            client.append("tailed/late", b"late\n")
            assert read_exactly(tail, 5) == b"late\n"
            for broker in world.cluster.brokers:
                broker.restart()
                client.append(name, b"after\n")
                assert read_exactly(tail, 6) == b"after\n"
            tail.send_signal(signal.SIGTERM)
            assert tail.communicate(timeout=60)[0] == b""
        finally:
            tail.kill()


def fragments_and_store_health(world):
    [name], selector = create(world, "files", codec="NONE")
    store_files(world.client, name, b"one\n", b"two\n")
    world.client.append(name, b"open\n")
    listed = world.gazctl.json("journals", "fragments", "-l", selector, "--url-ttl", "1m")
    assert [one["spec"]["end"] for one in listed] == [4, 8, 13]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(listed[1]["signed_url"]).read() == b"two\n"
    assert "signed_url" not in listed[2]
    table = world.gazctl("journals", "fragments", "-l", selector).decode()
    assert world.client.fragments(name)[0].sha1[:8] in table
    world.gazctl("journals", "store-health", world.store)
    world.gazctl("journals", "store-health", world.s3.new_url(bucket="absent"), fails=True)


def suspend(world):
    client, ([name], selector) = world.client, create(world, "resting")
    client.append(name, b"before\n")
    world.gazctl("journals", "suspend", "-l", selector)
    assert not client.journal(name).suspended
    world.gazctl("journals", "suspend", "-l", selector, "--force")
    assert client.journal(name).suspended
    assert b"level: PARTIAL" in world.gazctl("journals", "list", "-l", selector, "-o", "yaml")
    world.gazctl("journals", "reset-head", "-l", selector)
    assert world.gazctl("journals", "read", "-l", selector) == b"before\n"
    assert client.journal(name).suspended
    world.gazctl("journals", "append", "-l", selector, "-f", "lines", input=b"after\n")
    assert world.gazctl("journals", "read", "-l", selector) == b"before\nafter\n"


def prune(world):
    client, ([name, forever], selector) = world.client, create(world, "pruned", 2)
    store_files(client, forever, b"kept\n")
    store_files(client, name, b"old\n", b"older\n")
    stored_at = client.fragments(name)[-1].mod_time
    # Brokers apply a retention when it is set and once in each such period. gazctl comes between.
    time.sleep(5)
    spec = client.journal(name).spec
    client.apply(replace(spec, fragment=replace(spec.fragment, retention=10)))
    store_files(client, name, b"young\n")
    wait_until(lambda: time.time() > stored_at + 11)
    gazctl = world.gazctl.having(LOG_LEVEL="info")
    gazctl("journals", "prune", "-l", selector)
    client.apply(spec)  # Or a slow machine sees the young file expire too.
    assert gazctl.log.count("pruning fragment") == 2, gazctl.log
    findings = [verdict.findings for verdict in verdicts(client, [name, forever])]
    assert [[(one.kind, one.end) for one in found] for found in findings] == [[("pruned", 10)], []]
    assert b"".join(chunk.data for chunk in client.read(name)) == b"young\n"
    assert sorted(gazctl("journals", "read", "-l", selector).split()) == [b"kept", b"young"]
    assert len(gazctl.json("journals", "fragments", "-l", selector)) == 2


def shards(world):
    client, (names, _) = world.client, create(world, "tally", 2)
    end = client.append(names[0], b'{"amount": 3}\n').end
    with contextlib.ExitStack() as stack:
        first, _ = (
            stack.enter_context(
                ConsumerProcess(
                    APPLICATION,
                    world.folder / id,
                    broker=world.cluster.url,
                    id=id,
                    secrets=world.cluster.secrets,
                )
            )
            for id in ("a", "second")
        )
        gazctl = world.gazctl.having(CONSUMER_ADDRESS=first.url)

        def codes():
            [listing] = gazctl.json("shards", "list")
            return [sorted(one["code"] for one in shard["status"]) for shard in listing["shards"]]

        wait_until(lambda: codes() == [["PRIMARY", "STANDBY"]] * 2)
        assert first.query("/debug/stat", shard=names[0], after=f"{names[0]}:{end}")
        table = gazctl("shards", "list", "--lag", "--primary", "--replicas").decode()
        assert all(text in table for text in (f"{names[0]}:0", f"{names[1]}:0", ":STANDBY"))

        gazctl("shards", "unassign", "-l", f"id={names[0]}")
        edit(gazctl, "shards", f"id={names[1]}", "s/hot_standbys: 1/hot_standbys: 0/")
        wait_until(lambda: codes() == [["PRIMARY", "STANDBY"], ["PRIMARY"]])
        client.append(names[1], b'{"no amount": 1}\n')
        wait_until(lambda: codes()[1] == ["FAILED"])
        assert "KeyError" in json.dumps(gazctl.json("shards", "list"))


def tokens(world):
    secrets = world.cluster.secrets
    names, _ = create(world, "guarded", 2)

    def holding(token):
        return world.gazctl.having(BROKER_AUTH_KEYS=None, BROKER_AUTH_TOKEN=token)

    for token in (None, secrets.token(seconds=-60), secrets.forged_token(), secrets.token("read")):
        gazctl = holding(token)
        gazctl("journals", "list", fails=True)
        assert "Unauthenticated" in gazctl.log
    narrow = holding(secrets.token("list,read,append", f"name={names[0]}"))
    [listing] = narrow.json("journals", "list")
    assert [one["spec"]["name"] for one in listing["journals"]] == names[:1]
    narrow("journals", "append", "-l", "app", "-f", "lines", input=b"mine\n")
    assert narrow("journals", "read", "-l", "app") == b"mine\n"


def reset_head_after_every_disk_is_lost(world):
    client, ([name], selector) = world.client, create(world, "wrecked")
    store_files(client, name, b"stored\n")
    lost_end = client.append(name, b"lost\n").end
    for broker in world.cluster.brokers:
        broker.kill()
    for broker in world.cluster.brokers:
        shutil.rmtree(broker.data / "spool")
    world.cluster.start()
    with pytest.raises(newsreel.HeadUnknownError):
        client.append(name, b"refused\n")
    gazctl = world.gazctl
    gazctl("journals", "reset-head", "-l", selector)
    assert "level=error" not in gazctl.log, gazctl.log
    gazctl("journals", "append", "-l", selector, "-f", "lines", input=b"next\n")
    assert client.fragments(name)[-1].begin > lost_end
    assert gazctl("journals", "read", "-l", selector) == b"stored\nnext\n"
    assert "are lost" in gazctl.log, gazctl.log


def checks(with_tokens):
    """In order: the last two leave the brokers shaken."""
    return [
        apply_and_list,
        edit_keeps_our_fields,
        append_and_read,
        read_every_codec_by_url,
        fragments_and_store_health,
        suspend,
        prune,
        shards,
        *[tokens] * with_tokens,
        blocking_read_through_a_failover,
        reset_head_after_every_disk_is_lost,
    ]
