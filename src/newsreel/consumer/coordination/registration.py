"""Recording an application under its name, and refusing one that would meet the wrong state."""

import sys

from newsreel.cluster.keyspace.base import Keyspace, Put
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.records import ApplicationRecord
from newsreel.consumer.definition import Definition
from newsreel.model import envelope
from newsreel.model.errors import InvalidInputError


async def register(keys: Keyspace, definition: Definition) -> None:
    """`keys` are those of all applications."""
    key, record = f"{definition.name}/{records.APPLICATION}", definition.record
    while True:
        entry = await keys.get(key)
        if entry is None:
            await _check_is_new(keys, definition)
        elif (old := records.decode(entry, ApplicationRecord)) == record:
            return
        else:
            _check_is_same(old, definition)
        expect = {key: entry.revision if entry else 0}
        if await keys.transact(expect, [Put(key, envelope.encode(record))]):
            return


def _check_is_same(old: ApplicationRecord, definition: Definition) -> None:
    name, new = definition.name, definition.record
    if old.target != new.target and not definition.cls.name:
        raise InvalidInputError(
            f"the name {name!r} belongs to {old.target}. If {new.target} is that application, "
            f"give it `name = {name!r}`. If not, give it another name."
        )


async def _check_is_new(keys: Keyspace, definition: Definition) -> None:
    """A class that was renamed would start from nothing, and publish everything a second time."""
    if definition.cls.name:
        return
    new, module = definition.record, sys.modules.get(definition.cls.__module__)
    for entry in (await keys.range("")).changed:
        name, _, key = entry.key.partition("/")
        if key == records.APPLICATION:
            old = records.decode(entry, ApplicationRecord)
            where, _, cls = old.target.partition(":")
            gone = (
                where == definition.cls.__module__
                and cls.isidentifier()
                and not hasattr(module, cls)
            )
            if gone and old.sources == new.sources:
                raise InvalidInputError(
                    f"{new.target} looks like {old.target} renamed, and would start with no "
                    f"state. To go on with that state, give it `name = {name!r}`. To start anew, "
                    f"give it `name = {definition.name!r}`."
                )
