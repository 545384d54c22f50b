"""The names under which a log is put aside: app.log.2.gz, app.log-20240131, app-2024-01-31.log."""

import collections
import contextlib
import os
import re

from newsreel.ingest.read.content import STAMP, log_name, unpacked_name


def is_rotation(old: str, new: str) -> bool:
    """Whether a log at the path `old` would be put aside as `new`.

    That may be in another folder, unless a log of the same name is written there.
    """
    old = unpacked_name(old)
    name, new_name = os.path.basename(old), os.path.basename(unpacked_name(new))
    is_beside = os.path.dirname(old) == os.path.dirname(new)
    if not is_beside and os.path.exists(os.path.join(os.path.dirname(new), log_name(name))):
        return False
    if re.fullmatch(rf"{re.escape(name)}({STAMP}|\.old|\.bak)", new_name):
        return True
    # Files that are merely numbered or dated look the same, but then no log takes their place.
    stem, suffix = os.path.splitext(name)
    if re.fullmatch(r"\.\d{1,3}", suffix):
        is_shifted = re.fullmatch(re.escape(stem) + r"\.\d{1,3}", new_name)
        places = (old, f"{old}.gz", old.removesuffix(suffix))
        return bool(is_shifted) and any(map(os.path.exists, places))
    stamp = new_name.removeprefix(stem).removesuffix(suffix)
    is_stamped = new_name == stem + stamp + suffix and re.fullmatch(STAMP, stamp)
    return is_beside and bool(is_stamped) and os.path.exists(old)


def oldest_first(paths: list[str]) -> list[str]:
    """In their order, except that the files of a log come in that in which they were written."""
    logs: dict[str, list[int]] = collections.defaultdict(list)
    for at, path in enumerate(paths):
        logs[log_name(os.path.basename(path))].append(at)
    ordered = list(paths)
    for log, places in logs.items():
        live = [paths[at] for at in places if os.path.basename(unpacked_name(paths[at])) == log]
        if 0 < len(live) < len(places):
            aside = sorted({paths[at] for at in places} - set(live), key=age)
            for at, path in zip(places, aside + live, strict=True):
                ordered[at] = path
    return ordered


def age(path: str) -> tuple[int, int, str]:
    """Sorts rotated logs from old to new. Their names decide within one tick of the clock."""
    number = re.search(r"\.(\d{1,3})$", unpacked_name(path))
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns, -int(number[1]) if number else 0, path
    return 0, 0, path
