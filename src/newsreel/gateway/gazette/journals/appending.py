"""The Journal service's Append, through which clients also suspend journals and reset heads."""

import contextlib

from newsreel.client.journals import JournalClient
from newsreel.gateway.doors import Doors
from newsreel.gateway.gazette.journals.locating import RefusalError, Resolution
from newsreel.gateway.gazette.journals.reading import readable_head
from newsreel.gateway.gazette.messages import Message, enum_name, protocol
from newsreel.gateway.gazette.routes import ProcessId
from newsreel.gateway.gazette.statuses import journal_name
from newsreel.gateway.gazette.transport.calls import Call, converted, first_request
from newsreel.gateway.gazette.values import (
    fragment_message,
    labels_from,
    labels_message,
    selector_from,
)
from newsreel.gateway.upload import Upload, uploading
from newsreel.model.errors import (
    InvalidInputError,
    NewsreelError,
    RegisterMismatchError,
    StoreError,
)
from newsreel.model.fragment import Fragment
from newsreel.model.labels import Labels
from newsreel.model.registers import Conditions, mismatch
from newsreel.model.values import Commit, Head, Location

_APPENDING = ("SUSPEND_RESUME", "SUSPEND_NO_RESUME")
_OPERATING = ("SUSPEND_IF_FLUSHED", "SUSPEND_NOW", "SUSPEND_KEEP")


async def append(doors: Doors, me: ProcessId, call: Call) -> None:
    async with uploading(doors, call.authorization) as upload:
        request = await first_request(call)
        name = journal_name(request.journal)
        conditions = await converted(request.ByteSize(), _conditions, request)
        resolution, response = Resolution(upload.client, me), protocol.AppendResponse()
        try:
            location = await resolution.locate(name, request)
            _check_welcome(me, request, location)
            response.total_chunks = await _receive_content(call, request, upload)
            if enum_name(request, "suspend") in _APPENDING:
                commit = await upload.commit(name, conditions)
                registers = await _registers_after(upload.client, name, conditions)
            else:
                head = await _operate(upload.client, name, request, conditions or Conditions())
                commit, registers = Commit(head.offset, head.offset), head.registers
            appended = Fragment(name, commit.begin, commit.end, upload.sha1)
            response.commit.CopyFrom(fragment_message(appended, location.codec))
            _set_registers(response, registers)
        except NewsreelError as error:
            response.status = resolution.status(error)
            if isinstance(error, RegisterMismatchError):
                _set_registers(response, error.registers)
            if isinstance(error, StoreError):
                response.store_health_error = str(error)
        response.header.CopyFrom(await resolution.header())
        await call.send(response)


def _conditions(request: Message) -> Conditions | None:
    if request.content:
        raise InvalidInputError("an append's first frame has no content. Send it in the next.")
    if request.offset < 0:
        raise InvalidInputError(f"offset is {request.offset}. Use the journal's end, or 0 for any.")
    if enum_name(request, "suspend") not in _APPENDING + _OPERATING:
        raise InvalidInputError(f"{request.suspend} is no value of `suspend`.")
    check = selector_from(request.check_registers) if request.HasField("check_registers") else None
    conditions = Conditions(
        request.offset or None,
        check,
        set=labels_from(request.union_registers),
        remove_if=labels_from(request.subtract_registers),
    )
    # Before the content, which would be sent in vain.
    if excess := conditions.excess(request.journal):
        raise excess
    # Only appends with no conditions are batched.
    return None if conditions == Conditions() else conditions


def _check_welcome(me: ProcessId, request: Message, location: Location) -> None:
    mode = enum_name(request, "suspend")
    if location.suspended and mode == "SUSPEND_NO_RESUME":
        raise RefusalError("SUSPENDED")
    if request.do_not_proxy and location.primary not in ("", me.id):
        raise RefusalError("NOT_JOURNAL_PRIMARY_BROKER")
    if not location.enough_brokers and mode in _APPENDING:
        raise RefusalError("INSUFFICIENT_JOURNAL_BROKERS")


async def _receive_content(call: Call, request: Message, upload: Upload) -> int:
    """Take all up to the empty frame that commits. Returns how many frames that was."""
    frames = 0
    while (frame := await call.receive()) is not None:
        frames += 1
        content = frame.content
        if len(frame.ListFields()) > bool(content):
            raise InvalidInputError("only an append's first frame has more than content.")
        if not content:
            break
        if enum_name(request, "suspend") in _OPERATING:
            raise RefusalError("NOT_ALLOWED")
        await upload.add(content)
    if frame is None or await call.receive() is not None:
        raise InvalidInputError("an append ends with one empty frame. Nothing was appended.")
    if not upload.size and any(map(request.HasField, ("union_registers", "subtract_registers"))):
        raise InvalidInputError("registers change only together with content. Append some.")
    return frames


async def _registers_after(
    client: JournalClient, name: str, conditions: Conditions | None
) -> Labels:
    # The append has committed, so nothing that fails now may read as its failure.
    with contextlib.suppress(NewsreelError):
        return (await client.head(name)).registers
    return conditions.set if conditions else {}


def _set_registers(response: Message, registers: Labels) -> None:
    response.registers.CopyFrom(labels_message(registers))
    # Clients need the field even when it is empty.
    response.registers.SetInParent()


async def _operate(
    client: JournalClient, name: str, request: Message, conditions: Conditions
) -> Head:
    """Carry out an append that has no content and must not wake the journal."""
    mode = enum_name(request, "suspend")
    known, doubt = await readable_head(client, name)
    if request.offset not in (0, known):
        raise RefusalError("WRONG_APPEND_OFFSET")
    if doubt is not None:
        # Naming the end of the stored files is how `gazctl journals reset-head` asks.
        if mode != "SUSPEND_KEEP" or request.offset != known:
            raise doubt
        await client.reset_head(name)
    head = await client.head(name)
    if not conditions.accepts(head.registers):
        raise mismatch(name, head.registers)
    if mode != "SUSPEND_KEEP" and await client.suspend(name, force=mode == "SUSPEND_NOW"):
        raise RefusalError("SUSPENDED")
    return head
