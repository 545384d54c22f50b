"""Write a small data folder with this release, for every later release to open."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.system.releases import archive

_HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.releases", description=__doc__)
    parser.add_argument("--force", action="store_true", help="replace this version's archive")
    arguments = parser.parse_args()
    target = archive.path_of(version("newsreel"))
    if target.exists() and not arguments.force:
        sys.exit(
            f"error: {target} exists, and what a release wrote must never change. "
            "Raise the version, or pass --force if this one was never released."
        )
    paths = (_HERE / "past", _HERE.parents[2], os.environ.get("PYTHONPATH"))
    env = {name: value for name, value in os.environ.items() if not name.startswith("NEWSREEL_")}
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    with tempfile.TemporaryDirectory(prefix="newsreel-formats-") as scratch:
        folder = Path(scratch, "release")
        if subprocess.run(
            [sys.executable, "-m", "tests.system.releases.write", folder], env=env
        ).returncode:
            sys.exit("error: the data folder could not be written.")
        if leaks := archive.files_with(folder, [scratch, str(_HERE.parents[2]), sys.prefix]):
            sys.exit(f"error: these hold paths of this machine: {', '.join(leaks)}")
        archive.pack(folder, target)
    print(f"Wrote {target}, {target.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
