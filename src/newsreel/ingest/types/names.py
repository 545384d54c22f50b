"""Which column of the table each column of a file goes to. A label is a file's name for one."""

import collections
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from newsreel.model.errors import InvalidInputError
from newsreel.model.table import ENVELOPE_KEY


class Source(NamedTuple):
    """A column of a file. `place` counts from 1, and is 0 in JSON, whose keys have no order."""

    place: int
    label: str


class Placed(NamedTuple):
    """Where a column of an earlier file went. Release 0.1.0 did not record a header's labels."""

    place: int
    label: str | None
    name: str


Header: TypeAlias = tuple[Placed, ...]


def cleaned(label: str) -> str:
    return re.sub(r"\s*[\x00-\x1f\x7f-\x9f]+\s*", " ", unicodedata.normalize("NFC", label)).strip()


def words_of(label: str) -> list[str]:
    """In lower case, from snake_case, camelCase and the like."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", label)]


def folded(label: str) -> str:
    return cleaned(label).lower()


def is_named_by(flag: str, source: Source) -> bool:
    """Whether `--rename` means this column by `flag`, which is a label or a place such as #3."""
    return flag == source.label or (source.place > 0 and flag == f"#{source.place}")


class Naming:
    """What the files so far say about a table's columns. Each file that it names adds to that.

    `renamed` has today's name for each that a column has given up, which is in lower case.
    """

    def __init__(
        self,
        columns: Iterable[str],
        headers: Iterable[Header] = (),
        renamed: Mapping[str, str] | None = None,
        reserved: str = "",
        key: str | None = None,
    ) -> None:
        self.columns = {name.lower(): name for name in columns}
        self.renamed = renamed or {}
        self.reserved = reserved.lower()
        # A table with no columns yet may have a key, whose spelling its other writers use.
        self.key = {key.lower(): key} if key else {}
        # The latest comes last.
        self.headers: dict[Header, None] = {}
        for header in headers:
            self._note(header)

    def names(self, sources: Sequence[Source], bound: Mapping[int, str]) -> list[str]:
        """Those at the indexes in `bound` are settled. Raises if a column could go two ways."""
        names = _Match(self, sources, bound).names()
        self.columns |= {name.lower(): name for name in names}
        self._note(tuple(Placed(*one, name) for one, name in zip(sources, names, strict=True)))
        return names

    def _note(self, header: Header) -> None:
        self.headers.pop(header, None)
        self.headers[header] = None


class _Match:
    """One file's columns go where their labels went before, else by name, else to new columns."""

    def __init__(self, naming: Naming, sources: Sequence[Source], bound: Mapping[int, str]) -> None:
        self._naming = naming
        self._sources = sources
        self._bound = bound
        self._folded = [folded(one.label) for one in sources]
        self._names: dict[int, str] = {}
        self._taken = {naming.reserved, ENVELOPE_KEY}
        self._headers = [self._labelled(header) for header in reversed(naming.headers)]
        # The labels that have filled each column, by its name in lower case.
        self._fillers: dict[str, set[str | None]] = {}
        # The columns that each folded label has filled.
        self._filled: dict[str, set[str]] = {}
        for header in self._headers:
            for _, label, name in header:
                self._fillers.setdefault(name.lower(), set()).add(label)
                if label is not None:
                    self._filled.setdefault(folded(label), set()).add(name.lower())

    def names(self) -> list[str]:
        for at, name in self._bound.items():
            if name.lower() in self._taken:
                raise InvalidInputError(
                    f"its column {self._sources[at].label!r} cannot go to {name!r}, which is "
                    "taken. Give each column a name of its own, as in --rename '#3=NAME'."
                )
            self._give(at, name)
        self._follow_earlier_files()
        self._match_names()
        self._make_up_names()
        return [self._names[at] for at in range(len(self._sources))]

    def _give(self, at: int, name: str) -> None:
        self._taken.add(name.lower())
        spelled = self._naming.columns.get(name.lower()) or self._naming.key.get(name.lower())
        self._names[at] = spelled or name

    def _open(self) -> list[int]:
        return [at for at in range(len(self._sources)) if at not in self._names]

    def _labelled(self, header: Header) -> Header:
        """One with no labels is taken to be this file's, if that would have got the same names."""
        if all(one.label is not None for one in header):
            return header
        labels = dict(self._sources)
        taken = {"", self._naming.reserved, *(one.name.lower() for one in header)}
        for place, _, name in header:
            if (label := labels.get(place)) is None:
                return header
            if folded(label) != name.lower() and not (
                folded(label) in taken and _is_made_up(label, name)
            ):
                return header
        return tuple(Placed(place, labels[place], name) for place, _, name in header)

    def _follow_earlier_files(self) -> None:
        alike = collections.defaultdict(list)
        for at, (_, label) in enumerate(self._sources):
            alike[label if self._folded[at] else ""].append(at)
        earlier = collections.defaultdict(list)
        for header in self._headers:
            by_label = collections.defaultdict(list)
            for one in header:
                if one.label is not None:
                    by_label[one.label if folded(one.label) else ""].append(one)
            for label, placed in by_label.items():
                earlier[label].append((header, placed))
        claimed: dict[str, int] = {}
        for label, group in alike.items():
            if label not in earlier or all(at in self._names for at in group):
                continue
            for at, name in self._as_before(group, earlier[label]).items():
                if at in self._names or self._is_given_up(name):
                    continue
                if name.lower() in claimed:
                    other = self._sources[claimed[name.lower()]].label
                    raise self._doubt(at, [name], f"as {other!r} has gone there too")
                if name.lower() not in self._taken:
                    claimed[name.lower()] = at
                    self._give(at, name)

    def _is_given_up(self, name: str) -> bool:
        return name.lower() in self._naming.renamed

    def _as_before(
        self, group: list[int], earlier: list[tuple[Header, list[Placed]]]
    ) -> dict[int, str]:
        """For columns with one label, which only their order or place can tell apart."""
        if not self._folded[group[0]] and self._sources[group[0]].place:
            unmoved = [
                placed
                for header, placed in earlier
                if placed[0].place and self._is_laid_out_as(header)
            ]
            if unmoved:
                names = {one.place: one.name for placed in reversed(unmoved) for one in placed}
                places = {at: self._sources[at].place for at in group}
                return {at: names[place] for at, place in places.items() if place in names}
        for _, placed in earlier:
            if len(placed) == len(group):
                return {at: one.name for at, one in zip(group, placed, strict=True)}
        placed = earlier[0][1]
        raise self._doubt(
            next(at for at in group if at not in self._names),
            [one.name for one in placed],
            f"as this file has {len(group)} of that name and an earlier one had {len(placed)}",
        )

    def _is_laid_out_as(self, header: Header) -> bool:
        labels = {one.place: fold for one, fold in zip(self._sources, self._folded, strict=True)}
        return all(
            not place or folded(label or "") == labels.get(place, folded(label or ""))
            for place, label, _ in header
        )

    def _match_names(self) -> None:
        columns = self._naming.columns
        groups = collections.defaultdict(list)
        for at in self._open():
            if self._folded[at]:
                groups[self._folded[at]].append(at)
        for fold, group in groups.items():
            if fold in self._taken and fold not in columns:
                continue
            exact = [at for at in group if self._sources[at].label == columns.get(fold)]
            exact = exact or [at for at in group if self._base(at) == columns.get(fold)]
            first = (exact or group)[0]
            choices = self._choices(first, is_exact=bool(exact))
            if len(choices) > 1:
                raise self._doubt(first, choices, "whose names it has in other letters")
            if choices and len(exact or group) > 1 and not self._has_room(exact or group):
                raise self._doubt(first, choices, "as this file has another of that name")
            if choices:
                self._check_not_made_up(first, choices[0])
                self._give(first, choices[0])
        # A column that has a present name goes before one that has an earlier name for it.
        for fold, group in groups.items():
            today = self._naming.renamed.get(fold)
            if any(at in self._names for at in group):
                continue
            if today and today.lower() not in self._taken:
                self._give(group[0], today)
            elif fold not in self._taken:
                self._give(group[0], self._base(group[0]))

    def _choices(self, at: int, is_exact: bool) -> list[str]:
        """The free columns that a label may mean, which no earlier file had in these letters."""
        fold, columns = self._folded[at], self._naming.columns
        choices = {fold}
        if not is_exact and fold not in self._naming.renamed:
            choices |= self._filled.get(fold, set())
            made_up = f"{self._base(at)}_2"
            is_unknown = self._fillers.get(made_up.lower(), {None}) == {None}
            is_alone = self._folded.count(fold) == 1 and made_up.lower() not in self._folded
            if fold in columns and columns.get(made_up.lower()) == made_up and is_unknown:
                choices |= {made_up.lower()} if is_alone else set()
        return [columns[name] for name in sorted(choices - self._taken) if name in columns]

    def _has_room(self, group: list[int]) -> bool:
        """Whether the table was made for a repeated label, as by a run that added no rows."""
        name = f"{self._folded[group[0]]}_2"
        return name in self._naming.columns and name not in self._fillers

    def _check_not_made_up(self, at: int, name: str) -> None:
        labels = sorted(one for one in self._fillers.get(name.lower(), ()) if one is not None)
        if labels and all(_is_made_up(label, name) for label in labels):
            raise self._doubt(at, [name], f"whose name was made up for a column {labels[0]!r}")

    def _make_up_names(self) -> None:
        """Never one that another label has filled, or that a column has given up."""
        for at in self._open():
            name = base = self._base(at) or f"column_{self._sources[at].place or 1}"
            count = 1
            while not self._is_free(at, name):
                count += 1
                name = f"{base}_{count}"
            self._give(at, name)

    def _is_free(self, at: int, name: str) -> bool:
        if name.lower() in self._taken or self._is_given_up(name):
            return False
        labels = self._fillers.get(name.lower())
        if labels == {None} and name.lower() in self._naming.columns:
            if self._folded[at] == self._naming.reserved:
                return True
            raise self._doubt(at, [name], "as it is not known which columns of files went there")
        return not labels

    def _base(self, at: int) -> str:
        return cleaned(self._sources[at].label)

    def _doubt(self, at: int, names: Sequence[str], why: str) -> InvalidInputError:
        place, label = self._sources[at]
        is_clear = label.strip() and [one.label for one in self._sources].count(label) == 1
        meant = label if is_clear or not place else f"#{place}"
        flags = [f"--rename {shlex.quote(f'{meant}={name}')}" for name in (*names[:5], "NEW")]
        return InvalidInputError(
            f"its column {label!r} may or may not be the table's "
            f"{' or '.join(map(repr, names[:5]))}, {why}. "
            f"Pass {' or '.join(flags[:-1])}, or for a column of its own {flags[-1]}."
        )


def _is_made_up(label: str, name: str) -> bool:
    base = re.escape(cleaned(label)) or r"column(_\d+)?"
    return re.fullmatch(rf"{base}_\d+", name) is not None
