"""Labels, selectors, routes and fragments, to and from Gazette's messages."""

import collections
import functools
import hashlib
import struct

from newsreel.gateway.gazette.messages import Message, protocol
from newsreel.gateway.gazette.routes import NO_ROUTE, ProcessId, Route, long_enough
from newsreel.model.errors import InvalidInputError
from newsreel.model.fragment import Codec, Fragment
from newsreel.model.labels import (
    Labels,
    check_label_name,
    check_label_value,
    make_labels,
    values_of,
)
from newsreel.model.selector import Selector, Term, check_term_count
from newsreel.store.address import parse_address

_SUM_PARTS = struct.Struct(">QQI")


def labels_from(message: Message) -> Labels:
    values: dict[str, list[str]] = collections.defaultdict(list)
    for label in message.labels:
        if label.prefix:
            raise InvalidInputError(f"label {label.name!r} is a prefix, as only a selector's is.")
        values[label.name].append(label.value)
    return make_labels(values)


def labels_message(labels: Labels) -> Message:
    pairs = sorted((name, value) for name in labels for value in values_of(labels, name))
    return protocol.LabelSet(labels=[{"name": name, "value": value} for name, value in pairs])


def selector_from(message: Message) -> Selector:
    def terms(labels: Message) -> tuple[Term, ...]:
        for label in labels.labels:
            check_label_name(label.name)
            check_label_value(label.name, label.value)
        return tuple(Term(label.name, label.value, label.prefix) for label in labels.labels)

    check_term_count(len(message.include.labels) + len(message.exclude.labels))
    return Selector(terms(message.include), terms(message.exclude))


def route_message(route: Route) -> Message:
    return protocol.Route(
        members=[{"zone": one.zone, "suffix": long_enough(one.id)} for one in route.members],
        primary=route.primary,
        endpoints=[one.url for one in route.members],
    )


def header_message(me: ProcessId, revision: int, route: Route = NO_ROUTE) -> Message:
    """A keyspace need not be etcd, so the ids are ours. Clients only need them not to be 0."""
    cluster = _number(me.cluster)
    etcd = {"cluster_id": cluster, "member_id": cluster, "raft_term": 1}
    return protocol.Header(
        process_id={"zone": me.zone, "suffix": long_enough(me.id)},
        route=route_message(route),
        etcd=etcd | {"revision": max(1, revision)},
    )


def revision_asked(me: ProcessId, request: Message) -> int:
    """How recent a request wants the answer to be. Its header, if any, is of an earlier one."""
    if request.HasField("header") and request.header.etcd.cluster_id != _number(me.cluster):
        raise InvalidInputError("the request's header is of another cluster. Leave it out.")
    return int(max(request.header.etcd.revision, getattr(request, "min_etcd_revision", 0)))


def fragment_message(fragment: Fragment, codec: Codec) -> Message:
    """`codec` stands in for one that is not stored yet."""
    parts = _SUM_PARTS.unpack(bytes.fromhex(fragment.sha1)) if fragment.sha1 else (0, 0, 0)
    return protocol.Fragment(
        journal=fragment.journal,
        begin=fragment.begin,
        end=fragment.end,
        sum=dict(zip(("part1", "part2", "part3"), parts, strict=True)),
        compression_codec=(fragment.codec if fragment.stored else codec).value,
        backing_store=fragment.store,
        mod_time=mod_time(fragment),
        path_postfix=_postfix(fragment) if fragment.stored else "",
    )


def mod_time(fragment: Fragment) -> int:
    """To Gazette, 0 means that it is not stored."""
    return max(1, int(fragment.mod_time)) if fragment.stored else 0


def _postfix(fragment: Fragment) -> str:
    folder = parse_address(fragment.store).rewrite(f"{fragment.journal}/")
    return fragment.path.removeprefix(folder).rpartition("/")[0]


@functools.cache
def _number(cluster: str) -> int:
    return int.from_bytes(hashlib.sha256(cluster.encode()).digest()[:8]) | 1
