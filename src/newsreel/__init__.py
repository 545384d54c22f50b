"""A streaming log whose history is a data lake.

Start with `connect`. `newsreel.aio` is the same for asyncio, and `newsreel.spark` is for Spark.
"""

import importlib

TYPE_CHECKING = False  # Even `typing` takes a while to import.

if TYPE_CHECKING:
    from newsreel import aio as aio
    from newsreel import consumer as consumer
    from newsreel import export as export
    from newsreel import ingest as ingest
    from newsreel import spark as spark
    from newsreel.blocking import Client, connect
    from newsreel.formats.avro import avro_header
    from newsreel.formats.errors import BadRecordError, RecordError
    from newsreel.formats.framing import Framing, register_framing
    from newsreel.formats.headers import Headers
    from newsreel.messages.blocking import Publisher, Subscription
    from newsreel.messages.groups.operations import Group, GroupPartition
    from newsreel.messages.subscribe.subscriber import Last, Message, Numbers, Position
    from newsreel.model.epoch import Gap
    from newsreel.model.errors import (
        ArchivedError,
        BlobNotFoundError,
        ClosedError,
        ConflictError,
        DamagedDataError,
        DiskError,
        ForbiddenError,
        GapError,
        GroupNotFoundError,
        HeadUnknownError,
        InsufficientBrokersError,
        InvalidInputError,
        InvalidSpecError,
        JournalNotFoundError,
        LimitExceededError,
        MissingExtraError,
        NewerFormatError,
        NewsreelError,
        NotAllowedError,
        OffsetNotAvailableError,
        OutcomeUnknownError,
        PartitionsLostError,
        ProtocolError,
        RegisterMismatchError,
        StoreError,
        TableChangedError,
        TableNotFoundError,
        UnauthenticatedError,
        UnavailableError,
        WrongOffsetError,
    )
    from newsreel.model.fragment import Codec, Fragment
    from newsreel.model.spec import Change, Flags, FragmentSpec, JournalSpec
    from newsreel.model.values import Applied, Broker, Chunk, Commit, Head, Journal, Restored
    from newsreel.tables.description import Table
    from newsreel.wire.auth.credentials import Credentials

__all__ = [
    "Applied",
    "ArchivedError",
    "BadRecordError",
    "BlobNotFoundError",
    "Broker",
    "Change",
    "Chunk",
    "Client",
    "ClosedError",
    "Codec",
    "Commit",
    "ConflictError",
    "Credentials",
    "DamagedDataError",
    "DiskError",
    "Flags",
    "ForbiddenError",
    "Fragment",
    "FragmentSpec",
    "Framing",
    "Gap",
    "GapError",
    "Group",
    "GroupNotFoundError",
    "GroupPartition",
    "Head",
    "HeadUnknownError",
    "Headers",
    "InsufficientBrokersError",
    "InvalidInputError",
    "InvalidSpecError",
    "Journal",
    "JournalNotFoundError",
    "JournalSpec",
    "Last",
    "LimitExceededError",
    "Message",
    "MissingExtraError",
    "NewerFormatError",
    "NewsreelError",
    "NotAllowedError",
    "Numbers",
    "OffsetNotAvailableError",
    "OutcomeUnknownError",
    "PartitionsLostError",
    "Position",
    "ProtocolError",
    "Publisher",
    "RecordError",
    "RegisterMismatchError",
    "Restored",
    "StoreError",
    "Subscription",
    "Table",
    "TableChangedError",
    "TableNotFoundError",
    "UnauthenticatedError",
    "UnavailableError",
    "WrongOffsetError",
    "avro_header",
    "connect",
    "register_framing",
]

# Names load on first use. Brokers and Spark workers import this package too, and the command
# cannot handle Ctrl-C until this import is over.
_LAZY_MODULES = ("aio", "consumer", "export", "ingest", "spark")
_LAZY_NAMES = {
    "blocking": ("Client", "connect"),
    "messages.blocking": ("Publisher", "Subscription"),
    "messages.groups.operations": ("Group", "GroupPartition"),
    "formats.avro": ("avro_header",),
    "formats.errors": ("BadRecordError", "RecordError"),
    "formats.framing": ("Framing", "register_framing"),
    "formats.headers": ("Headers",),
    "messages.subscribe.subscriber": ("Last", "Message", "Numbers", "Position"),
    "model.epoch": ("Gap",),
    "model.fragment": ("Codec", "Fragment"),
    "model.spec": ("Change", "Flags", "FragmentSpec", "JournalSpec"),
    "model.values": ("Applied", "Broker", "Chunk", "Commit", "Head", "Journal", "Restored"),
    "tables.description": ("Table",),
    "wire.auth.credentials": ("Credentials",),
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"newsreel.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'newsreel' has no attribute {name!r}")
        home = next((key for key, names in _LAZY_NAMES.items() if name in names), "model.errors")
        value = globals()[name] = getattr(importlib.import_module(f"newsreel.{home}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]
