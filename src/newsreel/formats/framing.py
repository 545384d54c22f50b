"""Framings turn values into a journal's bytes and back. The `content-type` label picks one."""

import abc
import copy
import importlib
import importlib.metadata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import msgspec

from newsreel import extras
from newsreel.formats import uuids
from newsreel.formats.envelope import NO_ENVELOPE, Envelope
from newsreel.formats.errors import RecordError
from newsreel.formats.values import fitter, is_protobuf
from newsreel.model.errors import InvalidInputError, NewerFormatError, suggestion
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.schema import AVRO, CSV, JSON_LINES, PROTOBUF, Schema, check_schema, row_type
from newsreel.model.spec import JournalSpec
from newsreel.model.table import UUID_KEY, UUID_KEY_LABEL

__all__ = ["AVRO", "CSV", "JSON_LINES", "NOTHING", "PROTOBUF", "Framing", "register_framing"]

MAX_RECORD_BYTES = 64 << 20
# The value of a frame that holds no message, such as a blank line.
NOTHING: Any = object()
# What parsers raise for bad bytes.
PARSE_ERRORS = (ValueError, msgspec.MsgspecError, RecursionError)

_SHORT_NAMES = {"jsonl": JSON_LINES, "csv": CSV, "protobuf": PROTOBUF, "avro": AVRO}
_BUILT_IN = {JSON_LINES: "json", CSV: "csv", PROTOBUF: "protobuf", AVRO: "avro"}
_ENTRY_POINTS = "newsreel.framings"
_registered: dict[str, type["Framing"]] = {}
_Framing = TypeVar("_Framing", bound=type["Framing"])


class Unreadable(NamedTuple):
    """Stands in for the value of a frame that does not parse or fit."""

    reason: str
    data: bytes


class Decoded(NamedTuple):
    """The whole frames at the start of some bytes.

    `uuids` has 16 bytes a frame, or is empty if no frame has one. `clean` promises that no
    value is NOTHING or Unreadable. `envelopes` has one for each frame, or is empty if none has any.
    """

    sizes: list[int]
    values: list[Any]
    uuids: bytes
    clean: bool
    envelopes: Sequence[Envelope] = ()


class Framing(abc.ABC):
    """Subclass this and pass the class to `register_framing` to add a format.

    `schema` is the journal's, if it has one. `type` is the class that the reader asked for.
    """

    content_type: ClassVar[str]
    # Whether numbers with a fraction in JSON text are read as Decimals, which lose no digit.
    exact = False
    # Whether `decode` refuses what readers pass over, such as a field that the schema lacks.
    _is_strict = False

    def __init__(
        self, schema: Schema | None = None, uuid_key: str = UUID_KEY, type: Any = None
    ) -> None:
        self.schema = None if schema is None else check_schema(schema)
        self.uuid_key = uuid_key
        self.type = type
        self._row = row_type(self.schema or {})
        # Checks a value against the schema, and gives a dict of each column's Python type.
        self._fit_to_write = fitter(self._row, writing=True)
        self._fit_to_read = {n: fitter(kind, writing=False, path=n) for n, kind in self._row.fields}
        if uuid_key in (self.schema or ()):
            raise InvalidInputError(
                f"the column {uuid_key!r} has the name that transactions use. Rename it, or "
                f"name another key in the label {UUID_KEY_LABEL!r}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, (self.schema, self.uuid_key, self.type)

    def _with_schema(self, schema: Schema) -> Self:
        return self.__class__(schema, self.uuid_key, self.type)

    def _exactly(self) -> Self:
        twin = copy.copy(self)
        twin.exact = True
        return twin

    def _strictly(self) -> Self:
        twin = self._exactly()
        twin._is_strict = True
        twin._fit_to_read = {n: fitter(kind, writing=True, path=n) for n, kind in self._row.fields}
        return twin

    @abc.abstractmethod
    def encode(self, value: Any, uuid: bytes | None = None) -> bytes:
        """One frame, holding the 16 bytes of `uuid` if given. Raises RecordError."""

    @abc.abstractmethod
    def acknowledgement(self, uuid: bytes) -> bytes:
        """A frame that holds only a UUID."""

    @abc.abstractmethod
    def split(self, data: bytes) -> Sequence[int]:
        """Where each whole frame ends. `data` begins at a frame and may end inside one."""

    @abc.abstractmethod
    def decode(self, frame: bytes) -> tuple[Any, bytes | None]:
        """A frame's value and its UUID, if it has one. Raises ValueError."""

    def uuid_of(self, frame: bytes) -> bytes | None:
        """The UUID of a frame that does not decode, so that a rollback can hide it."""
        return None

    def abridge(self, data: bytes) -> bytes | None:
        """A few bytes to stand in for `data`, the start of a long frame.

        Whatever follows, `split` must end the frame at the same byte of it.
        """
        return None

    def _seal(self, envelope: bytes) -> bytes:
        """An envelope's JSON in the form that `_enclose` takes. It may be used many times."""
        return envelope

    def _enclose(self, frame: bytes, sealed: bytes) -> bytes | None:
        """The frame with an envelope in it, or None if it has no place for one."""
        return None

    def _bare(self, frame: bytes) -> bytes:
        """The frame as it would be with no envelope. Raises ValueError if it cannot tell."""
        return frame

    def _open(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        """As `decode`, with the frame's envelope."""
        return *self.decode(frame), NO_ENVELOPE

    def _decode_all(self, data: bytes) -> Decoded:
        """A built-in framing overrides this if it can decode many frames at once faster."""
        frames = [data[begin:end] for begin, end in pairwise([0, *self.split(data)])]
        values, found, envelopes, clean = [], [], [], True
        for frame in frames:
            uuid, envelope = None, NO_ENVELOPE
            try:
                value, uuid, envelope = self._open(frame)
                if self.type and value is not NOTHING and not uuids.is_acknowledgement(uuid):
                    value = self._typed(value)
                clean = clean and value is not NOTHING
            except PARSE_ERRORS as error:
                value, clean = Unreadable(str(error), frame), False
                uuid = uuid or self.uuid_of(frame)
            values.append(value)
            found.append(uuid or uuids.NIL)
            envelopes.append(envelope)
        stamps = b"".join(found) if found.count(uuids.NIL) < len(found) else b""
        if envelopes.count(NO_ENVELOPE) == len(envelopes):
            envelopes = []
        return Decoded(list(map(len, frames)), values, stamps, clean, envelopes)

    def _typed(self, value: Any) -> Any:
        """A decoded value as the class that the reader asked for."""
        if not is_protobuf(self.type):
            return msgspec.convert(value, self.type)
        from google.protobuf import json_format

        try:
            plain = msgspec.to_builtins(value)
            return json_format.ParseDict(plain, self.type(), ignore_unknown_fields=True)
        except (json_format.ParseError, TypeError) as error:
            raise ValueError(str(error)) from None

    def _unfinished(self, tail: bytes) -> str:
        """Why these last bytes of the input are an error; nothing if they are harmless."""
        return "it is cut short" if tail.strip(b"\r\n") else ""


def register_framing(framing: _Framing) -> _Framing:
    """Use this class for journals labelled with its `content_type`. Works as a decorator."""
    content_type = getattr(framing, "content_type", None)
    if not (isinstance(framing, type) and issubclass(framing, Framing) and content_type):
        raise InvalidInputError(f"{framing!r} is not a subclass of Framing with a content_type.")
    if content_type in _BUILT_IN and not framing.__module__.startswith("newsreel."):
        raise InvalidInputError(f"{content_type} is built in. Choose another content_type.")
    _registered[content_type] = framing
    return framing


def content_type_of(name: str) -> str:
    """The content type for "jsonl", "csv", "protobuf" or "avro", or a known one as it is."""
    return framing_class(_SHORT_NAMES.get(name, name)).content_type


def short_name_of(content_type: str) -> str:
    return next((name for name, one in _SHORT_NAMES.items() if one == content_type), content_type)


def framing_class(content_type: str) -> type[Framing]:
    if _BUILT_IN.get(content_type) == "avro":
        extras.AVRO.require()
    if content_type in _BUILT_IN:
        importlib.import_module(f"newsreel.formats.{_BUILT_IN[content_type]}.rows")
    elif content_type not in _registered:
        for entry in importlib.metadata.entry_points(group=_ENTRY_POINTS, name=content_type):
            register_framing(_load(entry))
    if content_type not in _registered:
        known = list({**_BUILT_IN, **_registered})
        raise InvalidInputError(
            f"no framing reads {content_type!r}. Use one of {', '.join(known)}, or add one with "
            f"newsreel.register_framing.{suggestion(content_type, [*known, *_SHORT_NAMES])}"
        )
    return _registered[content_type]


def _load(entry: importlib.metadata.EntryPoint) -> Any:
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise InvalidInputError(
            f"cannot load {entry.value}, the framing installed for {entry.name!r}: {error}. "
            "Repair or reinstall its package."
        ) from error


def framing_for(spec: JournalSpec, type: Any = None) -> Framing:
    try:
        kind = framing_class(spec.label(CONTENT_TYPE, JSON_LINES))
        return kind(spec.schema, spec.label(UUID_KEY_LABEL, UUID_KEY), type)
    except InvalidInputError as error:
        raise InvalidInputError(f"journal {spec.name!r}: {error}") from None


def exact_reader(framing: Framing) -> Framing:
    """A copy whose `decode` loses no digit of a number."""
    return framing._exactly()


def strict_reader(framing: Framing) -> Framing:
    """A copy for input that is yet to be written: it refuses what a reader would round or skip."""
    return framing._strictly()


def without_envelope(framing: Framing, data: bytes) -> bytes:
    """A bad record's bytes, for showing. An envelope that is itself at fault stays."""
    try:
        return framing._bare(data)
    except (*PARSE_ERRORS, NewerFormatError):
        return data


def record_too_large(size: int) -> RecordError:
    return RecordError(
        f"a record of {size} bytes is over the limit of {MAX_RECORD_BYTES >> 20} MiB. "
        "Split it, or store it elsewhere and publish its address."
    )
