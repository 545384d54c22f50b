"""Runs pytest on another release of PySpark, which is installed into the cache once.

python -m tests.harness.older_spark 4.1.4 tests/spark
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.support.store_server import installed, run

ROOT = Path(__file__).parents[2]


def python_with(release, folder):
    """A Python in `folder` that has this PySpark, and all else that the running one has."""

    def install(target):
        pip = [sys.executable, "-m", "pip", "install"]
        run(*pip, "--no-deps", "--target", target, f"pyspark=={release}")

    pyspark = installed(f"pyspark-{release}", install)
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    rest = sysconfig.get_path("purelib")
    (site / "others.pth").write_text(f"{pyspark}\nimport site; site.addsitedir({rest!r})\n")
    python = folder / "bin/python"
    run(python, "-c", f"import pyspark; assert pyspark.__version__ == {release!r}")
    return python


def main(release, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        python = python_with(release, Path(folder))
        return subprocess.run([python, "-m", "pytest", *arguments], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
