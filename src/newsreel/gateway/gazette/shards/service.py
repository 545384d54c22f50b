"""Gazette's Shard service, for the shards of a consumer process's own application."""

from newsreel.cluster.membership import Member
from newsreel.consumer.coordination.catalog import (
    ShardNotFoundError,
    ShardStatus,
    apply_shards,
    list_shards,
    retry_shards,
)
from newsreel.consumer.coordination.host import Host
from newsreel.consumer.spec import ShardChange, ShardSpec, labels_with_id
from newsreel.gateway.doors import Doorman
from newsreel.gateway.gazette.journals.catalog import ANY_REVISION, changed_names
from newsreel.gateway.gazette.messages import Message, consumer
from newsreel.gateway.gazette.routes import NO_ROUTE, ProcessId, Route, long_enough, make_route
from newsreel.gateway.gazette.shards.specs import shard_message, spec_from
from newsreel.gateway.gazette.transport.calls import Call, Service, first_request
from newsreel.gateway.gazette.values import header_message, selector_from
from newsreel.gateway.http.queries import QueryServer
from newsreel.model.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    UnavailableError,
)
from newsreel.model.values import Peer
from newsreel.wire.auth.tokens import Capability, Claims


def shard_service(host: Host, doorman: Doorman, queries: QueryServer) -> Service:
    shards = _Shards(host, doorman, queries)
    methods = {
        "List": shards.list_shards,
        "Apply": shards.apply,
        "Stat": shards.stat,
        "GetHints": shards.get_hints,
        "Unassign": shards.unassign,
    }
    return Service(consumer.DESCRIPTOR.services_by_name["Shard"], methods)


class _Shards:
    def __init__(self, host: Host, doorman: Doorman, queries: QueryServer) -> None:
        self._host = host
        self._admit = doorman.admit
        self._queries = queries
        self._usual = host.definition.record
        member = host.membership.member
        self._me = ProcessId(host.name, member.id, member.zone)

    async def list_shards(self, call: Call) -> None:
        async with self._admit(call.authorization, Capability.LIST) as claims:
            selector = selector_from((await first_request(call)).selector)
            shards = await list_shards(self._host.keys, self._host.name, selector)
            shown = [
                shard_message(shard, self._usual)
                for shard in shards
                if claims.covers(labels_with_id(shard.spec))
            ]
            header = self._header(max((shard.mod_revision for shard in shown), default=0))
            await call.send(consumer.ListResponse(header=header, shards=shown))

    async def apply(self, call: Call) -> None:
        host = self._host
        async with self._admit(call.authorization, Capability.APPLY) as claims:
            request = await first_request(call)
            ids, shards = changed_names(request, "id"), await self._by_shown_id()
            try:
                planned = [
                    self._plan(claims, id, change, shards.get(id))
                    for id, change in zip(ids, request.changes, strict=True)
                ]
                applied = await apply_shards(host.keys, host.client, host.name, planned)
                status, revision = "OK", max((one.revision for one in applied), default=0)
            except ConflictError:
                status, revision = "ETCD_TRANSACTION_FAILED", 0
            await call.send(consumer.ApplyResponse(status=status, header=self._header(revision)))

    def _plan(
        self, claims: Claims, id: str, asked: Message, shard: ShardStatus | None
    ) -> ShardChange:
        if asked.HasField("primary_hints"):
            raise InvalidInputError(
                "hints describe Gazette's recovery logs, which newsreel cannot read. Leave "
                "`primary_hints` out, and let the shard build its state from its sources."
            )
        current, revision = (shard.spec, shard.revision) if shard else (None, 0)
        spec = None if asked.delete else spec_from(asked.upsert, current, self._usual)
        _check_reach(claims, id, current, spec)
        if asked.expect_mod_revision not in (ANY_REVISION, revision):
            raise ConflictError(f"the shard {id!r} is at revision {revision}.")
        checked = None if asked.expect_mod_revision == ANY_REVISION else revision
        return ShardChange(current.id if current else id, spec, checked)

    async def stat(self, call: Call) -> None:
        async with self._admit(call.authorization, Capability.READ) as claims:
            request = await first_request(call)
            response, route = consumer.StatResponse(), NO_ROUTE
            try:
                spec = await self._find(claims, request.shard)
                goals = {name: max(0, request.read_through.get(name, 0)) for name in spec.journals}
                goals = {name: offset for name, offset in goals.items() if offset}
                read, published = await self._queries.stat(spec.id, goals, call.authorization)
                route = await self._route(spec.id)
                response.read_through.update(read)
                response.publish_at.update(published)
            except ShardNotFoundError:
                response.status = "SHARD_NOT_FOUND"
            except UnavailableError:
                response.status = "NO_SHARD_PRIMARY"
            response.header.CopyFrom(self._header(0, route))
            await call.send(response)

    async def get_hints(self, call: Call) -> None:
        """There are never any, which makes `gazctl shards prune` leave our logs alone."""
        async with self._admit(call.authorization, Capability.READ) as claims:
            request, status = await first_request(call), "OK"
            try:
                await self._find(claims, request.shard)
            except ShardNotFoundError:
                status = "SHARD_NOT_FOUND"
            await call.send(consumer.GetHintsResponse(status=status, header=self._header(0)))

    async def unassign(self, call: Call) -> None:
        async with self._admit(call.authorization, Capability.APPLY) as claims:
            request = await first_request(call)
            shards, chosen = await self._by_shown_id(), {}
            for id in request.shards:
                shard = shards.get(id)
                _check_reach(claims, id, shard.spec if shard else None, None)
                if shard and (
                    shard.state == "failed" or (shard.has_primary and not request.only_failed)
                ):
                    chosen[id] = shard
            if not request.dry_run:
                restart = not request.only_failed
                await retry_shards(self._host.keys, list(chosen.values()), restart=restart)
            await call.send(consumer.UnassignResponse(shards=list(chosen)))

    async def _by_shown_id(self) -> dict[str, ShardStatus]:
        shards = await list_shards(self._host.keys, self._host.name)
        return {long_enough(shard.id): shard for shard in shards}

    async def _find(self, claims: Claims, id: str) -> ShardSpec:
        specs = self._host.specs
        if id not in specs:
            await self._host.mirror.catch_up()
            id = next((one for one in specs if long_enough(one) == id), id)
        if id not in specs or not claims.covers(labels_with_id(specs[id].value)):
            raise ShardNotFoundError(f"there is no shard {id[:200]!r}.")
        return specs[id].value

    async def _route(self, id: str) -> Route:
        host, members = self._host, self._host.membership.members
        found = await host.locate(id)
        primary = found.id if isinstance(found, Member) else self._me.id
        assignment = host.allocator.assignments.get(id)
        ids = {primary, *(assignment.value.members if assignment else ())}
        live = (members[one].value for one in ids if one in members)
        return make_route((Peer(one.id, one.zone, one.url) for one in live), primary)

    def _header(self, revision: int, route: Route = NO_ROUTE) -> Message:
        return header_message(self._me, max(revision, self._host.mirror.revision), route)


def _check_reach(claims: Claims, id: str, old: ShardSpec | None, new: ShardSpec | None) -> None:
    touched = [labels_with_id(spec) for spec in (old, new) if spec] or [{"id": id}]
    if not all(map(claims.covers, touched)):
        raise ForbiddenError(f"the shard {id[:200]!r} is beyond the token's selector.")
    if new is None or claims.unrestricted:
        return
    # The process would read or write these journals with its own rights, for the caller.
    had = old or ShardSpec(new.id)
    if set(new.journals) - set(had.journals) or new.recovery_log_prefix != had.recovery_log_prefix:
        raise ForbiddenError(
            f"giving the shard {id!r} a source or a recovery log takes a token with no selector."
        )
