"""The two migrations of docs/reference/gazette.md, between the real Gazette and newsreel."""

import base64
import contextlib
import itertools
import random
import re

import pytest

import newsreel
from newsreel.store.fragments import list_fragments
from newsreel.testing import wait_until
from tests.gateway.gazette.commands import SPECS, verdicts
from tests.gateway.gazette.stubs import JournalStub, status

CODECS = ("NONE", "GZIP", "ZSTANDARD", "SNAPPY", "GZIP_OFFLOAD_DECOMPRESSION")


def lines(seed, size=200_000):
    return base64.encodebytes(random.Random(seed).randbytes(size))


def without_revisions(specs):
    return re.sub(rb"(?m)^ *revision: \d+\n", b"", specs)


def append(stub, name, content):
    def tried():
        answer = stub.append(name, content)
        assert re.match("OK|NO_JOURNAL_PRIMARY|INSUFFICIENT", status(answer)), status(answer)
        return status(answer) == "OK" and answer

    return wait_until(tried).commit


def has_overlap(files):
    return any(b.begin < a.end for a, b in itertools.pairwise(files))


def write_with_gazette(world, stack):
    """Returns each journal's content, and the specs as Gazette lists them once it is at rest."""
    broker = stack.enter_context(world.gazette("first"))
    gazctl = world.gazctl.having(BROKER_ADDRESS=broker.url)
    stub = stack.enter_context(JournalStub(broker.url))
    contents = {f"moved/{codec.lower()}": b"" for codec in CODECS} | {"moved/twice": b""}
    tree = SPECS.format(folder="moved", codec="GZIP", store=world.store)
    for name, codec in sorted(zip(contents, (*CODECS, "GZIP"), strict=True)):
        tree += f"  - {{name: {name}, fragment: {{compression_codec: {codec}}}}}\n"
    gazctl("journals", "apply", input=tree.replace("replication: 3", "replication: 1"))
    for seed, name in itertools.product(range(8), contents):
        append(stub, name, lines(seed))
        contents[name] += lines(seed)

    # Replicas that disagree on where to roll store the same bytes twice. A second cluster that
    # is given the same bytes in other portions leaves just such files.
    with world.gazette("other") as other, JournalStub(other.url) as twin:
        spec = stub.listed("moved/twice").spec
        spec.fragment.stores[:] = [world.store.replace("/?", "/twin/?")]
        twin.upsert(spec)
        whole = contents["moved/twice"]
        for begin, end in itertools.pairwise((0, 1000, 1_500_000, len(whole))):
            append(twin, "moved/twice", whole[begin:end])
        assert status(twin.append("moved/twice", suspend="SUSPEND_NOW")) == "SUSPENDED"
        wait_until(lambda: stored_end(spec.fragment.stores[0], "moved/twice") == len(whole))

    gazctl("journals", "suspend", "-l", "", "--force")
    for name, content in contents.items():
        wait_until(lambda name=name, whole=content: stored_end(world.store, name) == len(whole))
    copy_files(world, "twin/moved/twice/", "moved/twice/")
    return contents, gazctl("journals", "list", "-l", "app=moved", "-o", "yaml")


def stored_end(store, name):
    return max((file.end for file in list_fragments([store], name)), default=0)


def copy_files(world, source, target):
    s3, bucket = world.s3.client, world.s3.bucket
    root = world.store.partition("?")[0].split("/", 3)[3]
    for file in s3.list_objects_v2(Bucket=bucket, Prefix=root + source)["Contents"]:
        key = file["Key"].replace(source, target)
        s3.copy_object(Bucket=bucket, Key=key, CopySource=f"{bucket}/{file['Key']}")


def newsreel_continues_gazette(world):
    with contextlib.ExitStack() as stack:
        contents, specs = write_with_gazette(world, stack)
    assert has_overlap(list_fragments([world.store], "moved/twice"))
    client, gazctl = world.client, world.gazctl
    # One journal comes without its `suspend`, as if Gazette had simply been stopped.
    plain = min(contents)
    specs = re.sub(rb" *suspend:\n.*\n.*\n", b"", without_revisions(specs), count=1)
    gazctl("journals", "apply", input=specs)
    assert gazctl("journals", "read", "-l", f"name={plain}") == contents[plain]
    with pytest.raises(newsreel.HeadUnknownError):
        client.append(plain, b"too early\n")
    gazctl("journals", "reset-head", "-l", "")

    for name, content in contents.items():
        assert client.append(name, b"ours\n").begin == len(content)
        client.flush(name)
        assert b"".join(chunk.data for chunk in client.read(name)) == content + b"ours\n"
        assert gazctl("journals", "read", "-l", f"name={name}") == content + b"ours\n"
    found = {one.kind for verdict in verdicts(client, list(contents)) for one in verdict.findings}
    assert found == {"overlap"}


def gazette_continues_newsreel(world):
    client, contents = world.client, {}
    template = 'date={{ .Spool.FirstAppendTime.Format "2006-01-02" }}'
    for codec in CODECS:
        name = f"left/{codec.lower()}/part=000"
        fragment = newsreel.FragmentSpec(
            compression_codec=codec, stores=(world.store,), path_postfix_template=template
        )
        client.apply(newsreel.JournalSpec(name, {"app": "left"}, 1, fragment))
        for seed in range(3):
            client.append(name, lines(seed, 1 << 20))
            client.flush(name)
        contents[name] = b"".join(lines(seed, 1 << 20) for seed in range(3))
    world.gazctl("journals", "suspend", "-l", "app=left", "--force")
    specs = world.gazctl("journals", "list", "-l", "app=left", "-o", "yaml")

    with world.gazette("back") as broker, JournalStub(broker.url) as stub:
        gazctl = world.gazctl.having(BROKER_ADDRESS=broker.url)
        gazctl("journals", "apply", input=without_revisions(specs))
        for name, content in contents.items():
            assert gazctl("journals", "read", "-l", f"name={name}") == content
            assert append(stub, name, b"theirs\n").begin == len(content)


CHECKS = [newsreel_continues_gazette, gazette_continues_newsreel]
