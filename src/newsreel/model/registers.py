"""Conditions on an append, and the changes that it makes to the journal's registers."""

from collections.abc import Mapping

import msgspec

from newsreel.model.errors import InvalidInputError, LimitExceededError, RegisterMismatchError
from newsreel.model.fragment import check_offset
from newsreel.model.labels import Labels, check_label_name, make_labels, values_of
from newsreel.model.selector import Selector, Term, parse_selector
from newsreel.model.table import Stamp

MAX_REGISTER_BYTES = 16 << 10
# Room to check, remove and set every register in one append.
MAX_CONDITIONS_BYTES = 4 * MAX_REGISTER_BYTES
# A reset leaves this register alone, with the new head as its value: the others are unknown.
RESET = "newsreel/reset"


class Conditions(msgspec.Struct, frozen=True, array_like=True):
    """`remove_if` drops a register only if it has just these values, as Gazette's clients ask.

    `table` says which version of its table the append's rows were checked by. `keyed` says
    that a key chose their journal, which the table records before it takes them.
    """

    offset: int | None = None
    check: Selector | None = None
    set: Labels = {}
    remove: tuple[str, ...] = ()
    remove_if: Labels = {}
    table: Stamp | None = None
    keyed: bool = False

    @property
    def changes_registers(self) -> bool:
        return bool(self.set or self.remove or self.remove_if)

    def excess(self, journal: str) -> LimitExceededError | None:
        """Why no journal could take these, whatever registers it has."""
        if self.set and register_bytes(self.set) > MAX_REGISTER_BYTES:
            return registers_full(journal)
        if len(msgspec.msgpack.encode(self)) > MAX_CONDITIONS_BYTES:
            return LimitExceededError(
                f"an append's checks and changes of registers take at most {MAX_CONDITIONS_BYTES} "
                f"bytes, and this one to {journal!r} has more. Name fewer registers."
            )
        return None

    def accepts(self, registers: Labels) -> bool:
        # Gazette's rule: the first writer needs no special case to claim a new journal.
        if self.check is None or self.check == Selector() or not registers:
            return True
        # Only a writer that has seen the reset knows what an absent register means now.
        if RESET in registers and all(term.name != RESET for term in self.check.include):
            return False
        return self.check.matches(registers)

    def applied_to(self, registers: Labels) -> Labels:
        removed = frozenset(self.remove)
        kept = {
            name: value
            for name, value in registers.items()
            if name not in removed and value != self.remove_if.get(name)
        }
        if self.set:
            kept.pop(RESET, None)
        return kept | self.set


def registers_full(journal: str) -> LimitExceededError:
    return LimitExceededError(
        f"the registers of {journal!r} would exceed {MAX_REGISTER_BYTES} bytes. "
        "Remove some, or keep such state in the journal itself."
    )


def mismatch(journal: str, registers: Labels) -> RegisterMismatchError:
    if RESET in registers:
        cause = (
            f"its registers were lost when its head was reset to {registers[RESET]}, so no check "
            "of them can pass. Decide which writer goes on, and let that one set them with an "
            "append that has no check."
        )
    else:
        cause = (
            f"its registers are {registers}, which fails the check. Another writer has changed "
            "them; read them again before retrying."
        )
    message = f"cannot append to {journal!r}: {cause}"
    return RegisterMismatchError(message, journal=journal, registers=registers)


def make_conditions(
    offset: int | None,
    check_registers: Mapping[str, str] | str | None,
    set_registers: Mapping[str, str | None] | None,
) -> Conditions | None:
    if offset is None and check_registers is None and not set_registers:
        return None
    if offset is not None:
        check_offset("offset", offset)
    check = None
    if isinstance(check_registers, str):
        check = parse_selector(check_registers)
    elif check_registers is not None:
        labels = make_labels(check_registers)
        check = Selector(tuple(Term(name, v) for name in labels for v in values_of(labels, name)))
    changes = set_registers or {}
    if not isinstance(changes, Mapping):
        raise InvalidInputError(f"set_registers must map names to values, not be {changes!r}.")
    remove = tuple(name for name, value in changes.items() if value is None)
    for name in remove:
        check_label_name(name)
    kept = make_labels({name: value for name, value in changes.items() if value is not None})
    return Conditions(offset, check, kept, remove)


def register_bytes(registers: Labels) -> int:
    return len(msgspec.msgpack.encode(registers))
