"""The version of every format that newsreel stores, and the refusal of newer ones.

Raise a format's version whenever an earlier release would misread what this one writes. The reader
must then go on reading every earlier version: tests/system/releases opens what each release wrote.
"""

from typing import NamedTuple

from newsreel.model.errors import NewerFormatError


class Format(NamedTuple):
    name: str
    version: int

    def check(self, found: int, where: str = "") -> None:
        """Refuse what a later release wrote. Callers must not take the refusal for damage."""
        if found > self.version:
            raise NewerFormatError(
                f"{where or 'this'} is {self.name} of format version {found}, and this release "
                f"reads only up to {self.version}. Upgrade newsreel here; nothing was changed.",
                version=found,
            )


# Brokers
# Which files and folders it has, and what they mean. Its workers' folders are data folders too.
DATA_FOLDER = Format("a data folder", 2)
RECORD = Format("a record", 1)
# Records with versions of their own. Each is written as version 1 wherever that means the same.
SPEC = Format("a journal's spec", 2)
EPOCH = Format("an epoch record", 2)
TABLE_RECORD = Format("a table's record", 1)
KEYSPACE_FILE = Format("a keyspace file", 1)
SPOOL = Format("a spool", 2)
WRITE_AHEAD_LOG = Format("a write-ahead log", 1)
# Of its lines, of every kind's entries, and of which log has which name.
COORDINATOR_LOG = Format("a coordinator's log", 1)

# Messages and ingest
# Of its layout, and of the rule by which records are counted.
INDEX = Format("a fragment's index", 1)
AVRO_FRAME = Format("an Avro frame", 1)
# A record's key and headers.
ENVELOPE = Format("an envelope", 1)
HTTP_POSITION = Format("a position in a table", 1)
POSITION = Format("a subscription's position", 2)
INGEST_LEDGER = Format("an ingest ledger", 2)

# The lake
# Of its manifest, and of how its folders and files are named.
EXPORT = Format("an export", 2)

# Spark
STREAM_OFFSET = Format("a streaming offset", 2)
SUMMARY = Format("a file's summary", 2)
# Of its registers and of what its records mean. Each record has an envelope besides.
COMMIT_LOG = Format("a sink's commit log", 1)
PIPELINE_CHECKPOINT = Format("a pipeline's checkpoint", 1)

# Consumers
CHECKPOINT = Format("a shard's checkpoint", 2)
RECOVERY_LOG = Format("a recovery log", 1)
# A value's first byte. Pickles, which begin with 0x80, are read as well.
ROCKSDB_VALUE = Format("a RocksDB value", 1)
POSTGRES_CHECKPOINT = Format("a shard's checkpoint", 1)
