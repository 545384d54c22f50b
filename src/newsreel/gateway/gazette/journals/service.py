"""Gazette's Journal service, but for Replicate: brokers of the two systems are no peers."""

import functools

from newsreel.gateway.doors import Doors
from newsreel.gateway.gazette.journals import appending, catalog, content
from newsreel.gateway.gazette.messages import protocol
from newsreel.gateway.gazette.routes import ProcessId
from newsreel.gateway.gazette.transport.calls import Service

_METHODS = {
    "List": catalog.list_journals,
    "Apply": catalog.apply,
    "Read": content.read,
    "Append": appending.append,
    "ListFragments": content.list_fragments,
    "FragmentStoreHealth": content.check_store,
}


def journal_service(doors: Doors, me: ProcessId) -> Service:
    methods = {name: functools.partial(method, doors, me) for name, method in _METHODS.items()}
    return Service(protocol.DESCRIPTOR.services_by_name["Journal"], methods)
