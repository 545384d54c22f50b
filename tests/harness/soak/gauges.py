"""Measures a running site from outside: its processes, its folders and etcd."""

import base64
import contextlib
import json
import os
import urllib.request

import psutil

from tests.harness.soak.load import SCRATCH

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def sample(site):
    """Each reading, by its subject and its measure."""
    readings = {}
    for gauge in (_processes, _folders, _recovery_logs, _keyspace):
        readings |= {(subject, measure): value for subject, measure, value in gauge(site)}
    return readings


def _processes(site):
    yield from _usage("clients", [psutil.Process()])
    for name, process in site.processes().items():
        yield from _usage(name, [psutil.Process(process.pid)])
    if site.pipeline:
        jvm, workers = [], []
        for child in psutil.Process(site.pipeline.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                (jvm if child.name() == "java" else workers).append(child)
        yield from _usage("Spark", jvm, "JVM memory")
        yield from _usage("Spark's workers", workers)


def _usage(subject, processes, memory="memory"):
    rows = [(0, 0, 0)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            # Pages of mapped files come and go with the machine's other work.
            resident = process.memory_info()
            rows.append((resident.rss - resident.shared, process.num_fds(), process.num_threads()))
    for measure, *values in zip((memory, "descriptors", "threads"), *rows, strict=True):
        yield subject, measure, sum(values)


def _folders(site):
    store = site.cluster.store
    folders = {
        "tables' fragments": [store / name for name in ("events", "echoes", "rows", "totals")],
    }
    for name, processes in site.consumers.items():
        folders[f"{name}'s folders"] = [process.folder for process in processes]
    if site.pipeline:
        folders["pipeline's checkpoints"] = [store / ".newsreel/checkpoints"]
        folders["Spark's summaries"] = [store / ".newsreel/summaries"]
        folders["pipeline's scratch"] = [site.pipeline.scratch]
    found = {subject: _sizes(paths) for subject, paths in folders.items()}
    # Apart, or the logs' size would widen the tolerance for spools.
    spools = _sizes(broker.data / "spool" for broker in site.cluster.brokers)
    logs = {path: spools.pop(path) for path in list(spools) if path.endswith(".wal")}
    for subject, sizes in ({"spools": spools, "write-ahead logs": logs} | found).items():
        yield subject, "disk", sum(sizes.values())
        yield subject, "state files" if "checkpoints" in subject else "files", len(sizes)


def _sizes(folders):
    sizes = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    sizes[path] = os.stat(path).st_size
    return sizes


def _recovery_logs(site):
    for name in site.consumers:
        logs = site.client.journals(f"prefix=recovery/{name}/")
        live = sum(site.client.head(log.name).offset - log.first for log in logs)
        yield f"{name}'s live logs", "disk", live


def _keyspace(site):
    everything = base64.b64encode(b"\0").decode()
    found = _ask_etcd(site, "kv/range", key=everything, range_end=everything)["kvs"]
    sizes = {base64.b64decode(one["key"]).decode(): _size_of(one) for one in found}
    # A deleted journal keeps one record for good, so that its offsets are never used again.
    scratch = [key.partition(SCRATCH)[2] for key in sizes if SCRATCH in key]
    others = [size for key, size in sizes.items() if SCRATCH not in key]
    yield "keyspace", "keys", len(others)
    yield "keyspace", "key bytes", sum(others)
    yield "deleted journals", "keys each", len(scratch) / max(1, len(set(scratch)))
    yield "etcd's database", "disk", int(_ask_etcd(site, "maintenance/status")["dbSize"])


def _size_of(entry):
    return sum(len(base64.b64decode(entry.get(part, ""))) for part in ("key", "value"))


def _ask_etcd(site, call, **request):
    url = f"{site.cluster.etcd.url}/v3/{call}"
    with _HTTP.open(url, json.dumps(request).encode(), timeout=120) as response:
        return json.load(response)
