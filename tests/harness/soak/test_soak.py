import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.soak.levels import MIB, judge, table

ROOT = Path(__file__).parents[3]
_NOISE = random.Random(1)

SERIES = {
    "flat": ("memory", lambda n: 60 * MIB, False),
    "noisy": ("memory", lambda n: _NOISE.gauss(60, 3) * MIB, False),
    "warming up": ("memory", lambda n: (20 + min(n, 120)) * MIB, False),
    "falling": ("memory", lambda n: (400 - n) * MIB, False),
    "one spike": ("threads", lambda n: 90 if n == 350 else 12, False),
    "sawtooth": ("disk", lambda n: (n % 70) * MIB, False),
    "nothing": ("files", lambda n: 0, False),
    "slow leak": ("memory", lambda n: (60 + n / 30) * MIB, True),
    "late step": ("descriptors", lambda n: 40 if n < 300 else 60, True),
    "never pruned": ("disk", lambda n: n * MIB, True),
    "rising sawtooth": ("disk", lambda n: (n % 70 + n / 2) * MIB, True),
    "faster batches": ("state files", lambda n: (250 if n < 240 else 450) + n % 6 * 30, False),
    "a file a batch": ("state files", lambda n: 250 + 10 * n, True),
    "a key now and then": ("keys", lambda n: 500 + n // 20, True),
}


@pytest.mark.parametrize(("measure", "value", "grew"), SERIES.values(), ids=list(SERIES))
def test_only_lasting_growth_counts(measure, value, grew):
    trend = judge("it", measure, [value(n) for n in range(360)])
    assert trend.grew is grew
    assert table([trend]).endswith("grew") is grew


@pytest.mark.timeout(1200)
@pytest.mark.long
def test_a_short_soak_samples_everything_and_gets_the_right_results(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.harness.soak", "--minutes=0.5"],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    subjects = (
        "broker-2",
        "InRocksDB-b",
        "spools",
        "write-ahead",
        "checkpoints",
        "etcd's database",
    )
    for subject in subjects:
        assert subject in done.stdout
    assert done.stdout.endswith("PASSED\n")
