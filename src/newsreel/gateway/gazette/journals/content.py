"""The Journal service's calls that read: Read, ListFragments and FragmentStoreHealth."""

import contextlib

from msgspec.structs import replace

from newsreel.broker.scheduling import in_turns
from newsreel.gateway.client import DoorClient
from newsreel.gateway.doors import Doors
from newsreel.gateway.gazette.journals.locating import RefusalError, Resolution
from newsreel.gateway.gazette.journals.reading import Announcement, ReadCursor
from newsreel.gateway.gazette.journals.specs import seconds_in
from newsreel.gateway.gazette.messages import Message, protocol
from newsreel.gateway.gazette.routes import ProcessId
from newsreel.gateway.gazette.statuses import journal_name
from newsreel.gateway.gazette.transport.calls import Call, first_request
from newsreel.gateway.gazette.values import fragment_message, header_message, mod_time
from newsreel.model.errors import InvalidInputError, NewsreelError, UnauthenticatedError
from newsreel.model.fragment import LAST_OFFSET, Codec, Fragment
from newsreel.model.values import Chunk, Location
from newsreel.wire.auth.tokens import Capability
from newsreel.wire.messages import FRAGMENTS_PER_PAGE, MAX_SIGN_SECONDS

CONTENT_BYTES_PER_FRAME = 32736
DEFAULT_PAGE = 1000
MAX_PAGE = 10000


async def read(doors: Doors, me: ProcessId, call: Call) -> None:
    blocking = False
    try:
        async with doors.enter(call.authorization, Capability.READ) as caller:
            request = await first_request(call)
            blocking = request.block
            await _read(caller.client, me, request, call)
    except UnauthenticatedError:
        # A blocking read ends cleanly with its token, and the client opens it again.
        if not blocking:
            raise


async def _read(client: DoorClient, me: ProcessId, request: Message, call: Call) -> None:
    if request.offset < -1 or (request.end_offset and request.end_offset < max(0, request.offset)):
        raise InvalidInputError(
            f"cannot read from offset {request.offset} to {request.end_offset}. Give an offset "
            "from -1 up, and an end that is 0 or not before it."
        )
    cursor = ReadCursor(
        client,
        journal_name(request.journal),
        request.offset,
        lambda gap: not call.is_news((gap.journal, gap.end)),
        request.end_offset or LAST_OFFSET,
        block=request.block,
        since=request.begin_mod_time,
        metadata_only=request.metadata_only,
        urls_suffice=request.do_not_proxy,
    )
    resolution = Resolution(client, me)
    try:
        location = await _locate(resolution, cursor.name, request)
        async with contextlib.aclosing(cursor.run()) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    await _send_content(item, call)
                    continue
                if item.offset >= cursor.end:
                    # The client would fetch a URL that came last, though it wants no more.
                    item = item._replace(fragment=replace(item.fragment, url=""))
                await call.send(_announce(item, location.codec, await resolution.header()))
    except NewsreelError as error:
        status, header = resolution.status(error), await resolution.header()
        offset, head = max(0, cursor.offset), cursor.head
        await call.send(
            protocol.ReadResponse(status=status, header=header, offset=offset, write_head=head)
        )


def _announce(announcement: Announcement, codec: Codec, header: Message) -> Message:
    return protocol.ReadResponse(
        header=header,
        offset=announcement.offset,
        write_head=announcement.head,
        fragment=fragment_message(announcement.fragment, codec),
        fragment_url=announcement.fragment.url,
    )


async def _send_content(chunk: Chunk, call: Call) -> None:
    async for start in in_turns(range(0, len(chunk.data), CONTENT_BYTES_PER_FRAME)):
        content = chunk.data[start : start + CONTENT_BYTES_PER_FRAME]
        await call.send(protocol.ReadResponse(offset=chunk.offset + start, content=content))


async def _locate(resolution: Resolution, name: str, request: Message) -> Location:
    location = await resolution.locate(name, request)
    members = [member.id for member in location.route]
    # A journal with no brokers, as while it is suspended, is served by any.
    if request.do_not_proxy and members and resolution.me.id not in members:
        raise RefusalError("NOT_JOURNAL_BROKER")
    if not location.readable:
        raise RefusalError("NOT_ALLOWED")
    return location


async def list_fragments(doors: Doors, me: ProcessId, call: Call) -> None:
    async with doors.enter(call.authorization, Capability.READ) as caller:
        request = await first_request(call)
        _check_fragments_request(request)
        name, limit = journal_name(request.journal), request.page_limit or DEFAULT_PAGE
        resolution, response = Resolution(caller.client, me), protocol.FragmentsResponse()
        try:
            location = await _locate(resolution, name, request)
            found = await _matching_fragments(caller.client, name, request, limit + 1)
            async for fragment in in_turns(found[:limit]):
                spec = fragment_message(fragment, location.codec)
                response.fragments.add(spec=spec, signed_url=fragment.url)
            response.next_page_token = found[limit].begin if len(found) > limit else 0
        except NewsreelError as error:
            response.status = resolution.status(error)
        response.header.CopyFrom(await resolution.header())
        await call.send(response)


def _check_fragments_request(request: Message) -> None:
    if not 0 <= request.page_limit <= MAX_PAGE:
        raise InvalidInputError(f"page_limit is {request.page_limit}. Use 0 to {MAX_PAGE}.")
    if request.next_page_token < 0:
        raise InvalidInputError("next_page_token is negative. Use 0, or the last page's.")
    if request.end_mod_time and request.end_mod_time < request.begin_mod_time:
        raise InvalidInputError("end_mod_time is before begin_mod_time. Swap them.")
    if request.HasField("signatureTTL") and seconds_in(request.signatureTTL) <= 0:
        raise InvalidInputError("signatureTTL must be positive. Leave it out for no URLs.")


async def _matching_fragments(
    client: DoorClient, name: str, request: Message, wanted: int
) -> list[Fragment]:
    sign = min(seconds_in(request.signatureTTL), MAX_SIGN_SECONDS)
    earliest, latest = request.begin_mod_time, request.end_mod_time
    size = FRAGMENTS_PER_PAGE if earliest or latest else min(wanted, FRAGMENTS_PER_PAGE)
    found: list[Fragment] = []
    offset = request.next_page_token
    while len(found) < wanted:
        page, more = await client.fragments_for_pruner(name, offset, sign, size)
        async for fragment in in_turns(page):
            if fragment.begin <= request.next_page_token:
                # Any before it overlap it, and were on the last page.
                found.clear()
            time = mod_time(fragment)
            if earliest <= time <= (latest or time) if time else not latest:
                found.append(fragment)
        if not more:
            break
        offset = page[-1].end
    return found


async def check_store(doors: Doors, me: ProcessId, call: Call) -> None:
    async with doors.enter(call.authorization, Capability.READ) as caller:
        request = await first_request(call)
        if "://" not in request.fragment_store:
            raise InvalidInputError("fragment_store is no URL. Give one such as s3://bucket/path/.")
        if request.check_delete_prefix and not request.check_delete:
            raise InvalidInputError("check_delete_prefix is for check_delete. Set that too.")
        folder = request.check_delete_prefix if request.check_delete else None
        fault = await caller.client.check_store(request.fragment_store, delete_under=folder)
        response = protocol.FragmentStoreHealthResponse(
            status="FRAGMENT_STORE_UNHEALTHY" if fault else "OK",
            header=header_message(me, await caller.client.revision()),
            store_health_error=fault,
        )
        await call.send(response)
