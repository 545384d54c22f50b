"""Plain files through Spark's own JSON reader, which prunes columns and partitions by itself."""

import hashlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.types import StructType

from newsreel.formats.framing import Framing
from newsreel.model.errors import InvalidInputError
from newsreel.model.fragment import Fragment
from newsreel.spark.jvm.driver import is_local
from newsreel.spark.schemas import quoted
from newsreel.spark.source.columns import is_path
from newsreel.spark.source.json_plain import may_be_plain
from newsreel.spark.source.path_columns import path_values
from newsreel.store.address import parse_address

SETTING = "spark.newsreel.fileReader"
# Spark gives a compressed file to one task, however large it is. Our reader shares it out.
LARGEST_COMPRESSED = 128 << 20
MOST_SCANS = 100

# Spark picks a codec by these endings, and checks its checksum. It reads .sz as garbage, and would
# not notice that a .raw file has decayed.
_ENDINGS = (".gz", ".zst")
_SCHEMES = {"file": "file", "hdfs": "hdfs", "s3": "s3a", "gs": "gs"}
# What Hadoop takes for a pattern, an escape, a scheme or a null.
_ODD_PATH = re.compile(r"[*?\[\]{}\\%:\x00-\x1f]|__HIVE_DEFAULT_PARTITION__")
# Each is given, so that no setting of the session can make Spark pass over a fault.
_OPTIONS = {
    "mode": "FAILFAST",
    "ignoreCorruptFiles": "false",
    "ignoreMissingFiles": "false",
    "timeZone": "UTC",
    "columnNameOfCorruptRecord": "\0",
}


class _Group(NamedTuple):
    """Files that one scan reads. Spark finds the keys `found` in their folders below `base`."""

    base: str
    found: tuple[str, ...]
    fixed: tuple[tuple[str, str | None], ...]


class FileReader:
    def __init__(self, spark: SparkSession, framing: Framing) -> None:
        self._spark = spark
        self._schema = repr(framing.schema)
        self._prefixes = _reachable(spark) if may_be_plain(framing) else ()

    def judge_as(self, file: Fragment) -> str:
        """What a verdict on the file depends on; "" if Spark could not have the file anyway."""
        url = self._url(file)
        if url is None or not file.path.endswith(_ENDINGS):
            return ""
        if file.end - file.begin > LARGEST_COMPRESSED:
            return ""
        # Spark does not check the SHA-1, so a file that was touched since is judged again.
        state: tuple[int, ...] = (file.stored_size, int(file.mod_time))
        if url.startswith("file:"):
            try:
                status = os.stat(url.removeprefix("file://"))
            except OSError:
                return ""
            state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return hashlib.sha256(f"{self._schema} {state}".encode()).hexdigest()[:32]

    def are_scattered(self, files: Sequence[Fragment], columns: StructType) -> bool:
        """Whether their folders are so unlike that planning the scans would outlast them."""
        return len(self._groups(files, columns)) > MOST_SCANS

    def frames(self, files: Sequence[Fragment], columns: StructType) -> list[DataFrame]:
        groups = self._groups(files, columns)
        return [self._frame(group, urls, columns) for group, urls in groups.items()]

    def _groups(self, files: Sequence[Fragment], columns: StructType) -> dict[_Group, list[str]]:
        keys = [field.name for field in columns if is_path(field)]
        groups: dict[_Group, list[str]] = {}
        for file in files:
            url = self._url(file)
            assert url is not None
            groups.setdefault(_group(url, path_values(file), keys), []).append(url)
        return groups

    def _frame(self, group: _Group, urls: list[str], columns: StructType) -> DataFrame:
        fixed = dict(group.fixed)
        reader = self._spark.read.options(**_OPTIONS)
        if group.found:
            reader = reader.option("basePath", group.base)
        else:
            reader = reader.option("recursiveFileLookup", "true")  # Which finds no partitions.
        frame = reader.json(urls, StructType([f for f in columns if f.name not in fixed]))
        if not (fixed or group.found):
            return frame
        given = {key: functions.lit(fixed[key]).cast("string").alias(key) for key in fixed}
        return frame.select(
            [given.get(name, functions.col(quoted(name))) for name in columns.names]
        )

    def _url(self, file: Fragment) -> str | None:
        store = parse_address(file.store)
        path = f"/{store.folder}{file.path}"
        if store.scheme not in _SCHEMES or _ODD_PATH.search(path):
            return None
        url = f"{_SCHEMES[store.scheme]}://{store.host}{path}"
        return url if url.startswith(self._prefixes) else None


def _group(url: str, values: dict[str, str], keys: list[str]) -> _Group:
    folders = url.split("/")[:-1]
    found: list[str] = []
    while (key := folders[-1].partition("=")[0]) in keys and key not in found:
        if folders[-1] != f"{key}={values.get(key)}":
            break
        found.append(key)
        folders.pop()
    fixed = tuple((key, values.get(key)) for key in keys if key not in found)
    return _Group("/".join(folders) if found else "", tuple(found), fixed)


def _reachable(spark: SparkSession) -> tuple[str, ...]:
    """The beginnings of the URLs that every executor's JVM can read."""
    if str(spark.conf.get("spark.sql.legacy.timeParserPolicy")).upper() == "LEGACY":
        return ()
    default = "file:///" if is_local(str(spark.sparkContext.master)) else "none"
    given = str(spark.conf.get(SETTING, default)).strip()
    if given.lower() == "none":
        return ()
    prefixes = tuple(prefix.strip() for prefix in given.split(","))
    for prefix in prefixes:
        if not prefix.startswith(tuple(f"{scheme}://" for scheme in _SCHEMES.values())):
            raise InvalidInputError(
                f"{SETTING} is none, or URLs that executors can read, such as "
                f"file:///mnt/lake,s3a://bucket. It cannot hold {prefix[:80]!r}."
            )
    return tuple(prefix if prefix.endswith("/") else f"{prefix}/" for prefix in prefixes)
