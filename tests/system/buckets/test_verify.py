import random

import pytest
from msgspec.structs import replace

import newsreel
from newsreel import DamagedDataError, GapError
from newsreel.client.verify import explain
from newsreel.model.epoch import Gap
from newsreel.store.fragments import write_fragment
from newsreel.store.urls import open_store
from newsreel.testing import Cluster, wait_until
from tests.system.buckets.history import flipped, noted, read, rewrite, truncated, write


@pytest.mark.parametrize("change", [flipped, truncated])
@pytest.mark.parametrize("codec", list(newsreel.Codec))
def test_damage_is_caught_by_verify_and_by_readers(client, name, verify, s3_broker, codec, change):
    # The first file is read straight from the store, the last through the broker.
    content = write(client, name, 3, 200_000, compression_codec=codec)
    first, _, last = client.fragments(name)
    rewrite(first, change)
    rewrite(last, change)
    damaged = [("damaged", 0, 200_000), ("damaged", 400_000, 600_000)]
    for url in (client.url, s3_broker.bucket):
        with newsreel.connect(url) as reader:
            noted(reader, name)
            assert verify(url, name, fails=True) == damaged
            assert read(reader, name, 200_000, end=400_000) == content[200_000:400_000]
            for file in (first, last):
                with pytest.raises(DamagedDataError, match=file.sha1):
                    next(reader.read(name, file.begin))


def test_pruned_lost_and_unstored_are_told_apart(client, name, verify, command, s3_broker):
    write(client, name, 5)
    assert verify(client.url, name) == []
    client.append(name, b"fresh")
    client.prune(name, end=1000)
    assert verify(client.url, name) == [("pruned", 0, 1000), ("unstored", 5000, 5005)]
    for file in client.fragments(name):
        if file.begin in (1000, 4000):
            open_store(file.store).delete(file.path)
    expected = [("pruned", 0, 1000), ("lost", 1000, 2000), ("lost", 4000, 5000)]
    for options in ((), ("--quick",)):
        found = verify(client.url, name, *options, fails=True)
        assert found == [*expected, ("unstored", 5000, 5005)]
    printed = command(client.url, "journals", "verify", name, fails=True)
    assert printed.out.splitlines()[1].split()[:3] == [name, "FAILED", "2"]
    assert "1 of 1 journals did not verify" in printed.err
    client.flush(name)
    with newsreel.connect(s3_broker.bucket) as bucket:
        wait_until(
            lambda: any(one.gaps for one in bucket.journals(f"name={name}")),
            what="the note of the pruning",
        )
    assert verify(s3_broker.bucket, name, fails=True) == expected


def test_overlaps_are_faults_only_if_they_disagree(local, name, verify, newsreel_broker):
    content = write(local, name, 3)
    store = str(newsreel_broker.store)
    write_fragment(store, name, 500, 1200, "GZIP", "", lambda: [content[500:1200]])
    assert verify(local.url, name) == [("overlap", 500, 1000), ("overlap", 1000, 1200)]
    write_fragment(store, name, 2100, 2200, "GZIP", "", lambda: [bytes(100)])
    write_fragment(store, name, 3000, 3100, "GZIP", "", lambda: [bytes(100)])
    found = verify(local.url, name, fails=True)
    assert found[2:] == [("conflict", 2100, 2200), ("conflict", 3000, 3100)]


def test_quick_sees_a_short_plain_file(local, name, verify):
    write(local, name, 2, compression_codec="NONE")
    first, second = local.fragments(name)
    rewrite(first, flipped)
    rewrite(second, truncated)
    assert verify(local.url, name, "--quick", fails=True) == [("damaged", 1000, 2000)]


def test_a_write_only_journal_is_verified(local, name, verify):
    write(local, name, 1)
    local.apply(replace(local.journal(name).spec, flags="O_WRONLY"))
    local.append(name, b"more")
    assert verify(local.url, name) == []


def test_a_folder_out_of_reach_is_not_called_lost(local, name, verify, tmp_path):
    write(local, name, 1, stores=[(tmp_path / "far").as_uri()])
    local.fragments(name)
    wait_until(lambda: list(tmp_path.glob("far/.newsreel/journals/*")), what="the journal's note")
    (tmp_path / "far").rename(tmp_path / "elsewhere")
    assert verify(local.url, name, fails=True) == [("unknown", 0, 0)]


def test_every_missing_byte_gets_one_cause():
    for seed in range(300):
        rng = random.Random(seed)
        edges = sorted(rng.sample(range(60), 6))
        holes = list(zip(edges[::2], edges[1::2], strict=True))
        spans = [tuple(sorted(rng.sample(range(60), 2))) for _ in range(6)]
        gaps = [Gap(*span, rng.choice(["pruned", "lost"])) for span in spans[:4]]
        expected = {at: "lost" for hole in holes for at in range(*hole)}
        marks = [("unstored", span) for span in spans[4:]]
        marks += [("pruned", (gap.begin, gap.end)) for gap in gaps if gap.reason == "pruned"]
        for kind, span in marks:
            expected |= {at: kind for at in range(*span) if at in expected}
        found = explain(holes, gaps, spans[4:])
        pairs = sorted((at, one.kind) for one in found for at in range(one.begin, one.end))
        assert pairs == sorted(expected.items()), seed


def test_losing_every_disk_is_told_from_pruning(tmp_path, verify, command):
    with Cluster(tmp_path, brokers=2, args=["--lease", "2s"]) as cluster:
        with newsreel.connect(cluster.url) as client:
            content = write(client, "rides", 3)
            client.prune("rides", end=1000)
            client.append("rides", b"only in spools")
        for broker in cluster.brokers:
            broker.kill()
        url = cluster.add().url
        assert verify(url, "rides", fails=True) == [("pruned", 0, 1000), ("unknown", 3000, 3000)]
        with newsreel.connect(url) as client:
            head = client.reset_head("rides")
            client.shrink_cluster()
            client.append("rides", b"again")
            client.flush("rides")
            assert verify(url, "rides", fails=True) == [("pruned", 0, 1000), ("lost", 3000, head)]
            with pytest.raises(GapError) as gap:
                read(client, "rides")
            assert (gap.value.reason, gap.value.begin, gap.value.end) == ("lost", 3000, head)
            command(url, "journals", "prune", "rides", "--begin", 3000, "--end", head)
            assert verify(url, "rides") == [("pruned", 0, 1000), ("pruned", 3000, head)]
            assert read(client, "rides", skip_gaps=True) == content[1000:] + b"again"
