"""What a token's claims allow at a broker. Every door's requests are judged here."""

import functools
from typing import Any

from newsreel.broker.context import Context
from newsreel.broker.scheduling import in_turns
from newsreel.model.errors import (
    ForbiddenError,
    InvalidSpecError,
    JournalNotFoundError,
    NewsreelError,
)
from newsreel.model.labels import TABLE, values_of
from newsreel.model.names import is_internal, reserved_name
from newsreel.model.selector import Selector
from newsreel.model.spec import Change, JournalSpec
from newsreel.store.urls import normalise
from newsreel.wire import messages as wire
from newsreel.wire.auth.scopes import application_folder
from newsreel.wire.auth.tokens import CLIENT, Capability, Claims

LIST, APPLY, READ, APPEND = Capability.LIST, Capability.APPLY, Capability.READ, Capability.APPEND

# Any one of the capabilities will do. A message that is not here is for brokers alone.
_NEEDS: dict[type[wire.Message], Capability] = {
    wire.Apply: APPLY,
    wire.ChangeTable: APPLY | APPEND,
    wire.ListJournals: LIST,
    wire.ListDeleted: LIST,
    wire.Describe: CLIENT,
    wire.ListBrokers: CLIENT,
    wire.ViewCluster: CLIENT,
    wire.Locate: CLIENT,
    wire.Open: APPEND,
    wire.Append: APPEND,
    wire.Stage: APPEND,
    wire.Commit: APPEND,
    wire.Recall: APPEND,
    wire.Read: READ,
    wire.Seek: READ,
    wire.ListMarks: READ,
    wire.ReadTimes: READ,
    wire.Stat: READ | APPEND | APPLY,
    wire.ListFragments: READ,
    wire.Flush: APPEND | APPLY,
    wire.ResetHead: APPEND | APPLY,
    wire.Suspend: APPEND | APPLY,
    wire.Prune: APPLY,
    wire.Restore: APPLY,
    wire.Shrink: APPLY,
    wire.CheckStores: LIST | READ,
    wire.CheckStore: READ,
    wire.ConsumerKeys: LIST,
    wire.GroupHeartbeat: READ,
    wire.ListGroups: READ,
    wire.RewindGroup: APPLY,
    wire.DeleteGroup: APPLY,
}
# These reach beyond any set of journals.
_NEED_EVERY_JOURNAL: set[type[wire.Message]] = {wire.Restore, wire.Shrink}
_REPLAYS: set[type[wire.Message]] = {wire.Read, wire.Stat}


class _Both(Selector, frozen=True):
    """What a request's selector and a token's both match, which no one selector can say."""

    other: Selector = Selector()
    folders: tuple[str, ...] = ()

    def matches(self, labels: Any) -> bool:
        in_reach = self.other.matches(labels) or labels["name"].startswith(self.folders)
        return in_reach and Selector.matches(self, labels)


class Rights:
    def __init__(self, context: Context, claims: Claims) -> None:
        self.claims = claims
        self.narrow = not claims.unrestricted
        self.of_a_peer = claims.allows(Capability.REPLICATE) and not self.narrow
        self._context = context

    @property
    def sign_seconds(self) -> float:
        """A signed URL is a token of its own, and must not outlive the one that got it."""
        return max(1.0, self.claims.seconds_left)

    def check_kind(self, message: wire.Message) -> None:
        kind = type(message)
        if isinstance(message, wire.ChangeTable) and message.step not in ("cut", "describe"):
            self.claims.require(APPLY)
        self.claims.require(_NEEDS.get(kind, Capability.REPLICATE))
        if isinstance(message, wire.Read) and message.by_broker:
            self.claims.require(Capability.REPLICATE)
        if isinstance(message, wire.ConsumerKeys) and message.writes:
            self.claims.require(APPLY)
        if self.narrow and (kind not in _NEEDS or kind in _NEED_EVERY_JOURNAL):
            raise ForbiddenError(
                "this reaches the whole cluster, and the token is for some journals only. "
                "Use one that has no selector."
            )

    def reaches(self, name: str, kind: type[wire.Message]) -> bool:
        """Whether a message of this kind may be about this journal."""
        if is_internal(name):
            # Its coordinator appends from within its own process.
            is_mending = kind is wire.ResetHead and not self.narrow and self.claims.allows(APPLY)
            return is_mending or (self.of_a_peer and (kind in _REPLAYS or kind not in _NEEDS))
        if not self.narrow:
            return True
        spec = self._context.spec(name)
        return spec is not None and (
            self.claims.selector.selects(spec)
            or (bool(_NEEDS[kind] & READ) and name.startswith(self.claims.reads))
        )

    def reaches_deleted(self, name: str) -> bool:
        """A deleted journal has no labels, so only its name can put it in reach."""
        return not is_internal(name) and (not self.narrow or self._covers_by_name(name))

    def reaches_application(self, application: str) -> bool:
        folder = application_folder(application)
        return not self.narrow or (
            self._covers_by_name(folder) and not self.claims.selector.exclude
        )

    async def find(self, name: str, kind: type[wire.Message]) -> None:
        """A journal out of reach gets the same answer as a missing one, after the same wait."""
        if not self.reaches(name, kind):
            await self._context.catch_up()
            if not self.reaches(name, kind):
                if self._covers_by_name(name):
                    self._context.require_readable(name)
                raise self.refusal(name)

    def refusal(self, name: str) -> NewsreelError:
        if is_internal(name):
            return reserved_name(name)
        if self.reaches(name, wire.Read):
            return ForbiddenError(f"the token may only read {name!r}. Use one that covers it.")
        return not_found(name)

    def within(self, selector: Selector) -> Selector:
        if not self.narrow:
            return selector
        return _Both(selector.include, selector.exclude, self.claims.selector, self.claims.reads)

    def censor(self, error: NewsreelError) -> NewsreelError:
        """Some messages name other journals: a near miss, or the other side of a clash."""
        if isinstance(error, JournalNotFoundError) and (
            self.narrow or not self.claims.allows(LIST)
        ):
            return not_found(error.journal)
        if self.narrow and isinstance(error, InvalidSpecError) and error.field == "name":
            return InvalidSpecError(
                "name: one journal would keep its files inside another's folder; a deleted "
                "journal's files count too. Choose a name beside it instead.",
                field="name",
            )
        if self.narrow and error in self._context.specs.unreadable.values():
            return type(error)(
                "the broker cannot read a journal's spec, which a later release may have written. "
                "Its log names the journal.",
                **vars(error),
            )
        return error

    def check_change(self, change: Change) -> None:
        """Refuse a change that would touch, or bring into reach, what the token does not cover."""
        if not self.narrow:
            return
        name, spec, current = change.name, change.spec, self._context.spec(change.name)
        if current is None:
            # A deleted journal's bytes come back with its name, and its labels are not known.
            has_past = self._context.record(name).number or not self._context.is_readable(name)
            may_touch = not has_past or self._covers_by_name(name)
        else:
            may_touch = self.reaches(name, wire.Apply)
        if spec is None and not (may_touch and (current or self._covers_by_name(name))):
            raise self.refusal(name)
        if spec is None:
            return
        if not may_touch or not self.claims.selector.selects(spec):
            raise self._beyond(f"journal {name!r} is")
        if current is None:
            self._check_new_name(name)
        self._check_new_labels(spec, current)
        self._check_new_stores(spec, current)

    async def check_table(self, call: wire.ChangeTable) -> None:
        """A table's record holds for all its partitions, so the token must cover them all."""
        if self.narrow:
            await self._context.catch_up()
            if not self.covers_table(call.table):
                raise self._beyond(f"table {call.table[:200]!r}, if it exists, is")

    def covers_table(self, table: str) -> bool:
        members = self._context.tables.members.get(table, ())
        return not self.narrow or (
            bool(members) and all(self.reaches(name, wire.Apply) for name in members)
        )

    async def check_store(self, url: str, *, probes_folder: bool) -> None:
        """A token for some journals may have only those journals' stores examined."""
        if self.narrow:
            if probes_folder:
                raise self._beyond("writing a trial file in a folder of the store is")
            context = self._context
            used = {
                one
                async for name in in_turns(list(context.specs))
                if self.reaches(name, wire.CheckStore)
                for one in context.stores(name)
            }
            if normalise(url) not in map(normalise, used):
                raise self._beyond("this store is")

    def _covers_by_name(self, name: str) -> bool:
        return self._goes_by_name and self.claims.selector.matches({"name": name})

    @functools.cached_property
    def _goes_by_name(self) -> bool:
        selector = self.claims.selector
        return all(term.name == "name" for term in (*selector.include, *selector.exclude))

    def _check_new_name(self, name: str) -> None:
        """Any name can be given a label, and a store may hold files under it, now or later."""
        include, folder = self.claims.selector.include, name.partition("/")[0]
        if not any(term.name == "name" or term.value == folder for term in include):
            raise ForbiddenError(
                f"the token's selector, {self.claims.selector}, says nothing of names, so it may "
                "create journals only in a folder that is named after one of its values. "
                f"For {name!r}, use a token that covers its prefix."
            )

    def _check_new_labels(self, spec: JournalSpec, current: JournalSpec | None) -> None:
        """Readers choose journals by label, so a label is a way to put rows before them."""
        limited = self.claims.selector.wanted
        for label in spec.labels:
            had = values_of(current.labels, label) if current else ()
            for value in set(values_of(spec.labels, label)) - set(had):
                if label in limited:
                    allowed = limited[label].has_any((value,))
                else:
                    allowed = label != TABLE or spec.name.partition("/")[0] == value
                if not allowed:
                    raise self._beyond(f"the label {label}={value} of {spec.name!r} is")

    def _check_new_stores(self, spec: JournalSpec, current: JournalSpec | None) -> None:
        """A folder deeper in a store, or a rewritten path, could be another journal's."""
        policy = self._context.policy
        had = current.fragment.stores if current else ()
        for url in spec.fragment.stores:
            if url not in had and not policy.is_listed(policy.resolve(url)):
                raise ForbiddenError(
                    f"journal {spec.name!r}: a token with a selector may name only a store that "
                    "the brokers were given, exactly as they were. Leave `fragment.stores` out, "
                    "or apply the spec with a token that has no selector."
                )

    def _beyond(self, what: str) -> ForbiddenError:
        return ForbiddenError(
            f"{what} beyond the token's selector, {self.claims.selector}. Use a wider token."
        )


def not_found(name: str) -> JournalNotFoundError:
    return JournalNotFoundError(
        f"there is no journal {name!r} that this token can see. Check the name, and the token's "
        "selector with `newsreel tokens show`.",
        journal=name,
    )
