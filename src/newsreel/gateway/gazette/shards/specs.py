"""Shards to and from Gazette's messages."""

from typing import Any

from msgspec.structs import asdict

from newsreel.consumer.coordination.catalog import ReplicaStatus, ShardStatus
from newsreel.consumer.coordination.records import ApplicationRecord, Role
from newsreel.consumer.spec import ShardSpec, Source
from newsreel.gateway.gazette.journals.specs import changed, duration, seconds_in
from newsreel.gateway.gazette.messages import Message, consumer
from newsreel.gateway.gazette.routes import long_enough, make_route
from newsreel.gateway.gazette.statuses import journal_name
from newsreel.gateway.gazette.values import labels_from, labels_message, route_message
from newsreel.model.errors import InvalidInputError, InvalidSpecError
from newsreel.model.values import Peer

_CODES = {
    None: "IDLE",
    Role.RECOVERING: "BACKFILL",
    Role.STANDBY: "STANDBY",
    Role.PRIMARY: "PRIMARY",
}


def shard_message(shard: ShardStatus, usual: ApplicationRecord) -> Message:
    replicas = {one.member.id: one for one in shard.replicas}
    peers = (Peer(id, one.member.zone, one.member.url) for id, one in replicas.items())
    route = make_route(peers, shard.replicas[0].member.id if shard.has_primary else "")
    return consumer.ListResponse.Shard(
        spec=_spec_message(shard.spec, usual),
        mod_revision=shard.revision,
        create_revision=shard.create_revision,
        route=route_message(route),
        status=[_status(replicas[member.id]) for member in route.members],
    )


def spec_from(message: Message, current: ShardSpec | None, usual: ApplicationRecord) -> ShardSpec:
    """What is just as a listing showed it stays as it is, and may follow the application."""
    try:
        fields = _fields(message)
        if current is not None:
            fields = asdict(current) | changed(_fields(_spec_message(current, usual)), fields)
        return ShardSpec(**fields)
    except InvalidInputError as error:
        raise InvalidSpecError(f"shard {message.id[:512]!r}: {error}") from None


def _status(replica: ReplicaStatus) -> Message:
    if replica.failure or replica.role is Role.FAILED:
        return consumer.ReplicaStatus(code="FAILED", errors=[str(replica.failure or "it failed")])
    return consumer.ReplicaStatus(code=_CODES[replica.role])


def _spec_message(spec: ShardSpec, usual: ApplicationRecord) -> Message:
    def setting(name: str) -> Any:
        value = getattr(spec, name)
        return getattr(usual, name) if value is None else value

    return consumer.ShardSpec(
        id=long_enough(spec.id),
        sources=[asdict(source) for source in spec.sources],
        labels=labels_message(spec.labels),
        hot_standbys=setting("hot_standbys"),
        max_txn_duration=duration(setting("max_txn_duration")),
        min_txn_duration=duration(setting("min_txn_duration")),
        disable=spec.disable,
        recovery_log_prefix=spec.recovery_log_prefix,
        # Gazette's clients refuse a listing unless just the shards with a log have one.
        hint_prefix="/hints" if spec.recovery_log_prefix else "",
    )


def _fields(message: Message) -> dict[str, Any]:
    return {
        "id": message.id,
        "sources": [Source(journal_name(one.journal), one.min_offset) for one in message.sources],
        "labels": labels_from(message.labels),
        "hot_standbys": message.hot_standbys,
        "max_txn_duration": seconds_in(message.max_txn_duration) or None,
        "min_txn_duration": seconds_in(message.min_txn_duration),
        "disable": message.disable,
        "recovery_log_prefix": message.recovery_log_prefix,
    }
