"""What a token covers: the journals of a table or an application, and narrowing to hand it on."""

import math
from collections.abc import Iterable

from newsreel.model.errors import InvalidInputError, LimitExceededError
from newsreel.model.selector import Selector, Term
from newsreel.wire.auth.tokens import Capability, Claims

MAX_TERMS = 200
_SHARED_FOLDERS = ("newsreel-export", "newsreel-ingest", "newsreel-spark", "recovery")


def table_terms(table: str) -> list[Term]:
    if table in _SHARED_FOLDERS:
        raise InvalidInputError(
            f"the folder {table}/ holds records of every table or application. "
            "If the token is to cover them all, use --prefix."
        )
    return [
        Term("name", f"{table}/", prefix=True),
        Term("name", f"newsreel-ingest/{table}"),
        Term("name", f"newsreel-spark/pipelines/{table}"),
        Term("name", f"newsreel-spark/sinks/{table}/", prefix=True),
    ]


def application_terms(application: str) -> list[Term]:
    return [Term("name", application_folder(application), prefix=True)]


def application_folder(application: str) -> str:
    """Where its recovery logs are. A token that covers all of it covers the application's keys."""
    return f"recovery/{application}/"


def narrowed(claims: Claims, wanted: Claims) -> Claims:
    """What both allow, where one selector can say that. Elsewhere it keeps to `claims`."""
    own, asked = claims.selector, wanted.selector
    if len(asked.include) + len(asked.exclude) + len(wanted.reads) > MAX_TERMS:
        raise LimitExceededError(f"a token is narrowed to at most {MAX_TERMS} terms. Use fewer.")
    passed_on = Capability.READ | Capability.APPEND
    # A selector's terms also say which names and labels its holder may give. So a term more
    # can be a right more, unless all of them are on names.
    if claims.unrestricted or (_is_on_names(own) and _is_on_names(asked)):
        passed_on |= Capability.APPLY
    return Claims(
        claims.capabilities & wanted.capabilities & passed_on,
        _both(own, asked),
        math.floor(min(claims.expires, wanted.expires)),
        claims.subject,
        tuple(folder for folder in claims.reads if folder in wanted.reads),
    )


def _is_on_names(selector: Selector) -> bool:
    return {term.name for term in selector.include} == {"name"}


def _both(own: Selector, asked: Selector) -> Selector:
    include: list[Term] = []
    exclude = [*own.exclude, *asked.exclude]
    for label in dict.fromkeys(term.name for term in (*own.include, *asked.include)):
        ours = [term for term in own.include if term.name == label]
        theirs = [term for term in asked.include if term.name == label]
        if not ours or (theirs and _within(theirs, ours) == theirs):
            include += theirs
        elif label != "name" or not theirs:
            # A journal may have several values of a label, and match each selector by another.
            include += ours
        elif common := _within(theirs, ours) + _within(ours, theirs):
            include += common
        else:
            include += ours[:1]
            exclude += ours[:1]
    return Selector(tuple(dict.fromkeys(include)), tuple(dict.fromkeys(exclude)))


def _within(terms: Iterable[Term], wider: list[Term]) -> list[Term]:
    """Those that match nothing but what one of `wider` does."""

    def is_within(term: Term, other: Term) -> bool:
        if other.prefix or not other.value:
            return term.value.startswith(other.value)
        return term == other

    return [term for term in terms if any(is_within(term, other) for other in wider)]
