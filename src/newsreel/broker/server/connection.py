"""The serving end of a native connection, from a client or from another broker."""

import asyncio
from typing import cast

import msgspec

from newsreel.broker.broker import Broker
from newsreel.broker.replication import follower
from newsreel.broker.scheduling import Signal, turns, unexpected
from newsreel.broker.server.admission import Admission
from newsreel.broker.server.calls import answer
from newsreel.broker.server.reads import ReadStream
from newsreel.broker.server.rights import Rights, not_found
from newsreel.broker.server.staging import StagedAppends
from newsreel.model.errors import (
    ClosedError,
    LimitExceededError,
    NewsreelError,
    NotAllowedError,
    ProtocolError,
    UnauthenticatedError,
    UnavailableError,
    shortened,
)
from newsreel.model.names import MAX_NAME_BYTES, check_journal_name
from newsreel.wire import messages as wire
from newsreel.wire.errors import InDoubtError
from newsreel.wire.frames import PREAMBLE, FrameReader, FrameWriter, encode_frame
from newsreel.wire.intake import MESSAGES_PER_TURN, Intake

MAX_CALLS = 65536
IDLE_SECONDS = 300.0
# What a connection may take while it has no good token.
STRANGER_SECONDS = 10.0
STRANGER_BYTES = 64 << 10

_WRITE_BUFFER_BYTES = 2 << 20
# Past this, the other end is sending requests without reading their answers.
_MAX_WRITE_BUFFER_BYTES = 64 << 20
_SIGN_OF_LIFE_SECONDS = 1.0
# These go through the whole catalog. More of them wait, so that other clients get their turns.
_SCANS = (wire.ListJournals, wire.ListDeleted, wire.ListBrokers)
_SCANS_AT_ONCE = 16
_DECODER = msgspec.msgpack.Decoder(wire.ToBroker)


class Connection(asyncio.Protocol):
    def __init__(self, broker: Broker) -> None:
        self.writable = True
        self.drained = Signal()
        self._broker = broker
        self._env = broker.context.env
        self._gate = broker.context.gate
        self._reader = FrameReader(_DECODER)
        self._calls: dict[int, tuple[wire.Call, asyncio.Task[None]]] = {}
        self._reads: dict[int, ReadStream] = {}
        self._staged = StagedAppends(broker.context.settings.staging, self._env)
        self._scans = asyncio.Semaphore(_SCANS_AT_ONCE)
        # The journal of each append that has no answer yet, by its call's id.
        self._unanswered: dict[int, str] = {}
        # The journals that the present rights are known to allow appends to.
        self._appendable: set[str] = set()
        self._scope: object = None
        self._admission = Admission(broker.context, self._on_new_rights)
        self._active_at = self._env.monotonic()
        self._stranger_bytes = 0
        self._heard = False
        self._last_pong_at = 0.0
        self._transport: asyncio.Transport
        self._writer: FrameWriter
        self._intake: Intake[wire.ToBroker]

    @property
    def sign_seconds(self) -> float:
        return self._admission.rights.sign_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self._transport.write(PREAMBLE)
        self._writer = FrameWriter(self._transport)
        self._intake = Intake(self._transport, self._handle)
        self._gate.guests[self] = None
        self._admission.check_again()

    def connection_lost(self, exc: Exception | None) -> None:
        self._gate.guests.pop(self, None)
        # So that no read goes on while it waits to be cancelled.
        self.writable = False
        calls, self._calls, shared = self._calls, {}, turns()
        for _, task in calls.values():
            shared.wake(task.cancel)
        self._reads.clear()
        self._staged.close()
        for name in set(self._unanswered.values()):
            self._withdraw(name, None)

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        self.drained.fire()

    def data_received(self, data: bytes) -> None:
        if self._stranger_bytes > STRANGER_BYTES:
            return
        self._heard = True
        try:
            messages = self._reader.feed(data)
        except ProtocolError as error:
            self._hang_up(error)
            return
        self._intake.add(messages)
        if self._admission.refusal is not None and not self._admission.token:
            self._stranger_bytes += len(data)
            if self._stranger_bytes > STRANGER_BYTES:
                # It is closed later: now, with its bytes unread, it would lose this answer.
                self.fail(0, self._admission.refusal)
        elif not messages:
            self._show_life()

    def _show_life(self) -> None:
        """The client's ping may be stuck behind a slow frame, or behind its many requests."""
        if self._env.monotonic() - self._last_pong_at > _SIGN_OF_LIFE_SECONDS:
            self._last_pong_at = self._env.monotonic()
            self.send(wire.Pong())

    def _handle(self, messages: list[wire.ToBroker]) -> None:
        self._heard = True
        if len(messages) == MESSAGES_PER_TURN:
            self._show_life()
        try:
            for message in messages:
                if type(message) is wire.Append:
                    self._append(message)
                elif type(message) is wire.Replicate and self._admission.rights.of_a_peer:
                    self._replicate(message)
                else:
                    self._dispatch(message)
        except (ProtocolError, NotAllowedError) as error:
            self._hang_up(error)

    def _hang_up(self, error: NewsreelError) -> None:
        self._gate.report(error)
        self.fail(0, error)
        self._transport.close()

    def send(self, message: wire.Message) -> None:
        transport = self._transport
        if type(message) is wire.Appended:
            self._unanswered.pop(message.id, None)
        if transport.is_closing():
            return
        if not self.writable and transport.get_write_buffer_size() > _MAX_WRITE_BUFFER_BYTES:
            transport.abort()
        elif type(message) is wire.Data:
            self._writer.write_data(message)
        else:
            self._writer.write(encode_frame(message))

    def fail(self, call_id: int, error: NewsreelError) -> None:
        if isinstance(error, ClosedError):
            # It is a part of this broker that closed. The caller would take it for its own client.
            error = InDoubtError(f"broker {self._broker.context.id!r} is stopping.")
        self._unanswered.pop(call_id, None)
        self._broker.context.counters.failures[type(error).__name__] += 1
        self.send(wire.Failure(call_id, type(error).__name__, shortened(error), vars(error)))
        if not call_id:
            # The connection is about to close.
            self._writer.flush()

    def inspect(self, now: float) -> None:
        self._admission.check_again()
        if self._heard:
            self._heard, self._active_at = False, now
        self._staged.drop_if_idle_since(now - IDLE_SECONDS)
        admission = self._admission
        stranger = admission.refusal is not None and now - admission.refused_at > STRANGER_SECONDS
        if stranger or now - self._active_at > IDLE_SECONDS:
            self.fail(0, InDoubtError("the broker closed a connection that was of no use"))
            self._transport.abort()

    def respecified(self, journals: set[str]) -> None:
        if self._admission.rights.narrow:
            self._appendable -= journals
            self._review_reads(journals)

    def _authorize(self, call: wire.Authorize) -> None:
        try:
            self._admission.authorize(call.token)
        except UnauthenticatedError as error:
            self.fail(call.id, error)
        else:
            self._succeed(call.id, None)

    def _narrow(self, call: wire.Narrow) -> None:
        try:
            self._succeed(call.id, self._admission.narrow(call))
        except NewsreelError as error:
            self.fail(call.id, error)

    def _on_new_rights(self) -> None:
        """Appends that were already taken still get their answers, so none is left in doubt."""
        claims = self._admission.rights.claims
        scope = (claims.capabilities, claims.selector, claims.reads)
        # A token that is merely renewed changes nothing, and there may be many reads to review.
        if scope != self._scope:
            self._scope = scope
            self._appendable.clear()
            self._review_reads(None)

    def _review_reads(self, journals: set[str] | None) -> None:
        """Only a read goes on for ever. Any other call was allowed, and may be half done."""
        for call, _ in list(self._calls.values()):
            if isinstance(call, wire.Read) and (journals is None or call.journal in journals):
                error = self._admission.objection(call)
                if error is None and not self._admission.rights.reaches(call.journal, wire.Read):
                    error = not_found(call.journal)
                if error is not None:
                    self._cancel(call.id)
                    self.fail(call.id, error)

    def _append(self, request: wire.Append) -> None:
        staged = self._staged.take(request.stage) if request.stage else None
        if len(request.data) > (0 if request.stage else wire.MAX_INLINE_BYTES):
            if staged is not None:
                staged.close()
            raise ProtocolError(f"an append over {wire.MAX_INLINE_BYTES} bytes must be staged.")
        name = request.journal
        journal = self._broker.journals.get(name)
        lost = request.stage and staged is None
        primary = None if journal is None or lost else journal.reconciler.primary
        if primary is not None and (name in self._appendable or self._may_append(request)):
            conditions = request.conditions
            refusal: NewsreelError | None = conditions.excess(name) if conditions else None
            if refusal is None:
                self._unanswered[request.id] = name
                primary.submit(self, request, staged)
                return
        else:
            # Out of reach or missing, the client asks again with Open, and learns no more.
            moving = UnavailableError(f"{name[:512]!r} is changing brokers.")
            refusal = self._admission.objection(request) or moving
        self.fail(request.id, refusal)
        if staged is not None:
            staged.close()

    def _may_append(self, request: wire.Append) -> bool:
        if self._admission.objection(request) or not self._admission.rights.reaches(
            request.journal, wire.Append
        ):
            return False
        self._appendable.add(request.journal)
        return True

    def _replicate(self, message: wire.Replicate) -> None:
        journal = self._broker.journals.get(message.journal)
        if journal is None:
            self.send(wire.Refused(message.journal, message.epoch, "a replica has left its epoch"))
        else:
            follower.replicate(journal, self, message)

    def _dispatch(self, message: wire.ToBroker) -> None:
        journals = self._broker.journals
        match message:
            case wire.Credit():
                if stream := self._reads.get(message.id):
                    stream.add_credit(message.bytes)
            case wire.Ping():
                self.send(wire.Pong())
            case wire.Cancel():
                if name := self._unanswered.pop(message.id, None):
                    self._withdraw(name, message.id)
                self._cancel(message.id)
            case wire.Authorize():
                self._authorize(message)
            case wire.Narrow():
                self._narrow(message)
            case _ if error := self._admission.objection(message):
                if not isinstance(message, wire.Call):
                    raise error.with_traceback(None)
                self.fail(message.id, error)
            case wire.Stage():
                self._stage(message)
            case wire.Stored():
                if journal := journals.get(message.fragment.journal):
                    follower.note_stored(journal, message)
            case wire.Withdraw():
                if journal := journals.get(message.journal):
                    follower.withdraw(journal, message.epoch)
            case wire.Call():
                self._start(message)

    def _start(self, call: wire.Call) -> None:
        if call.id in self._calls:
            raise ProtocolError(f"call {call.id} is already under way.")
        if len(self._calls) >= MAX_CALLS:
            limit = f"a client may have {MAX_CALLS} reads and calls at once. Close some."
            self.fail(call.id, LimitExceededError(limit))
            return
        self._broker.context.counters.calls[type(call).__name__] += 1
        if isinstance(call, wire.Read):
            self._reads[call.id] = ReadStream(self, call)
        answering = self._answer(call, self._admission.rights, self._reads.get(call.id))
        self._calls[call.id] = call, asyncio.create_task(answering)

    async def _answer(self, call: wire.Call, rights: Rights, stream: ReadStream | None) -> None:
        try:
            if len(name := getattr(call, "journal", "")) > MAX_NAME_BYTES:
                check_journal_name(name)
            if stream is not None:
                await rights.find(name, wire.Read)
                value: object = await stream.run(await self._broker.find(name))
            elif isinstance(call, _SCANS):
                async with self._scans:
                    value = await answer(self._broker, rights, call)
            else:
                value = await answer(self._broker, rights, call)
            self._succeed(call.id, value)
        except Exception as error:
            known = error if isinstance(error, NewsreelError) else unexpected(error)
            self.fail(call.id, rights.censor(known))
        finally:
            # After a Cancel, the id may be another call's by now.
            if self._calls.get(call.id, (None,))[0] is call:
                del self._calls[call.id]
                self._reads.pop(call.id, None)

    def _succeed(self, call_id: int, value: object) -> None:
        self.send(wire.Result(call_id, msgspec.Raw(msgspec.msgpack.encode(value))))

    def _stage(self, call: wire.Stage) -> None:
        try:
            self._staged.add(call.stage, call.data)
        except ProtocolError:
            raise
        except OSError as error:
            self.fail(call.id, self._broker.context.disk_health.failed(error))
        except NewsreelError as error:
            self.fail(call.id, error)
        else:
            self._succeed(call.id, None)

    def _withdraw(self, name: str, call_id: int | None) -> None:
        journal = self._broker.journals.get(name)
        if journal is not None and journal.primary is not None:
            journal.primary.withdraw(self, call_id)

    def _cancel(self, call_id: int) -> None:
        self._reads.pop(call_id, None)
        if (started := self._calls.pop(call_id, None)) is not None:
            started[1].cancel()
        if (staged := self._staged.take(call_id)) is not None:
            staged.close()
