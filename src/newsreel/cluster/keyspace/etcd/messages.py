"""What etcd's JSON gateway answers: only the fields that the keyspace reads.

The gateway leaves out zero values, writes 64-bit integers as text, and bytes as base64.
"""

from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class Header(msgspec.Struct):
    revision: int


class KeyValue(msgspec.Struct, gc=False):
    key: bytes
    mod_revision: int
    create_revision: int = 0
    value: bytes = b""
    lease: int = 0


class Reply(msgspec.Struct):
    header: Header


class RangeReply(Reply):
    kvs: list[KeyValue] = []
    more: bool = False


class Deletion(msgspec.Struct):
    deleted: int = 0


class OperationReply(msgspec.Struct):
    response_delete_range: Deletion | None = None

    @property
    def changed_a_key(self) -> bool:
        return self.response_delete_range is None or self.response_delete_range.deleted > 0


class TransactionReply(Reply):
    succeeded: bool = False
    responses: list[OperationReply] = []


class LeaseReply(msgspec.Struct, rename="upper"):
    id: int
    ttl: int = 0


class LoginReply(msgspec.Struct):
    token: str


class Event(msgspec.Struct, gc=False):
    kv: KeyValue
    type: str = "PUT"


class WatchReply(msgspec.Struct):
    events: list[Event] = []
    canceled: bool = False
    cancel_reason: str = "its history was compacted"


class Streamed(msgspec.Struct, Generic[T]):
    """One line of a streaming call."""

    result: T


class Status(msgspec.Struct):
    message: str = ""


class Failure(Status):
    error: Status | str = ""

    @property
    def reason(self) -> str:
        return self.error.message if isinstance(self.error, Status) else self.message or self.error


def parse(data: bytes, type: type[T]) -> T | None:
    try:
        return msgspec.json.decode(data, type=type, strict=False)
    except (msgspec.DecodeError, UnicodeError):
        return None
