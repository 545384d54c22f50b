"""Which journals a group's selectors choose now, whether or not a member is running."""

from collections.abc import Iterable, Sequence

import msgspec

from newsreel.broker.context import Context
from newsreel.broker.scheduling import in_turns
from newsreel.broker.server.rights import Rights
from newsreel.model.selector import Selector, parse_selector
from newsreel.wire.auth.tokens import Capability, Claims


class _Choice(msgspec.Struct, array_like=True):
    """A selector chooses only what its member's token may read. Coordinators log it."""

    selector: Selector
    scope: Selector
    reads: tuple[str, ...]


def choice_of(selector: str, rights: Rights) -> str:
    """What the core knows a member's selector by."""
    claims = rights.claims
    choice = _Choice(parse_selector(selector), claims.selector, claims.reads)
    return msgspec.json.encode(choice).decode()


async def chosen(context: Context, choices: Iterable[str], journals: Sequence[str]) -> set[str]:
    """Those of these journals that any of the choices has."""
    found = set()
    for text in list(choices):
        choice = msgspec.json.decode(text, type=_Choice)
        claims = Claims(Capability.READ, choice.scope, reads=choice.reads)
        selector = Rights(context, claims).within(choice.selector)
        async for name in in_turns(journals):
            if (spec := context.spec(name)) is not None and selector.selects(spec):
                found.add(name)
    return found
