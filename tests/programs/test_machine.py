"""A container's limits, from the files that each kind of cgroup shows them in."""

import os

import pytest

from newsreel.programs import machine
from newsreel.spark.jvm import driver as jvm

GIB = 1 << 30
UNLIMITED = "9223372036854771712"


@pytest.fixture
def inside(tmp_path, monkeypatch):
    """Puts this process in some cgroups, on a host of 64 cores and 256 GiB."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 64 << 20}.get)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)

    def enter(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return enter


CASES = {
    "v2 with no limit": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 256),
    "v2 container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 8 * GIB}, 3, 8),
    "v2 service in a tighter slice": (
        "0::/a.slice/b.service",
        {
            "a.slice/cpu.max": "200000 100000",
            "a.slice/memory.max": 16 * GIB,
            "a.slice/b.service/cpu.max": "400000 100000",
            "a.slice/b.service/memory.max": 4 * GIB,
            "a.slice/other.service/memory.max": GIB,
        },
        2,
        4,
    ),
    "v1 container, which sees its group as the root": (
        "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/",
        {
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2 * GIB,
        },
        1,
        2,
    ),
    "v1 with no limit": (
        "4:memory:/\n2:cpu,cpuacct:/",
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": UNLIMITED,
        },
        64,
        256,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(inside, case):
    own, files, cores, gib = CASES[case]
    inside(own, files)
    assert (machine.usable_cores(), machine.usable_memory()) == (cores, gib * GIB)


@pytest.mark.parametrize(("gib", "heap"), [(16, "4096m"), (3, "1024m"), (1, "512m")])
def test_spark_is_sized_for_its_container(inside, tmp_path, gib, heap):
    inside("0::/", {"cpu.max": "300000 100000", "memory.max": gib * GIB})
    settings = jvm._settings("local[*]", tmp_path)
    assert settings["spark.driver.memory"] == heap
    assert settings["spark.sql.shuffle.partitions"] == "3"
