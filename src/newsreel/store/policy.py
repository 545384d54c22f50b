"""Which stores a spec may name, and what its file:// URLs mean."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from newsreel.model.errors import InvalidInputError, StoreError
from newsreel.store.address import Address, parse_address
from newsreel.store.backends.folder import confine

ANY = "any"

# These cannot choose a server, an identity, or who may read what is written.
_HARMLESS_OPTIONS = frozenset({"find", "replace", "region", "replication", "storageclass"})


class StorePolicy:
    """Specs may name the cluster's `own` store, and whatever lies within an `allowed` one.

    With a `file_root`, a spec's file:// URL is a place under that folder, as it is in Gazette.
    """

    def __init__(
        self, own: str, allowed: Iterable[str] = (), file_root: Path | None = None
    ) -> None:
        given = [word for text in allowed for word in _split(text)]
        self.file_root = "" if file_root is None else str(file_root)
        self._own = own
        self._any = ANY in given
        self._allowed = [parse_address(text) for text in given if text != ANY]
        if self.file_root:
            self._allowed.append(parse_address(self.file_root))

    def confine_folders(self) -> None:
        """From now on, this process follows no link out of an allowed folder."""
        confine([Path("/", one.folder) for one in self._allowed if one.scheme == "file"])

    def resolve(self, url: str) -> str:
        """The store that a spec means by `url`."""
        return under_root(url, self.file_root)

    def as_in_a_spec(self, url: str) -> str:
        """The opposite of `resolve`."""
        address = parse_address(url)
        if not self.file_root or address.scheme != "file":
            return url
        root = parse_address(self.file_root).folder
        if not address.folder.startswith(root):
            raise InvalidInputError(
                f"no spec can name {url}, which is outside --file-root. Move it there first."
            )
        return dataclasses.replace(address, folder=address.folder.removeprefix(root)).url

    def check(self, url: str) -> None:
        """Raises StoreError unless the operator allowed this store, which is resolved already."""
        if self._any or url == self._own:
            return
        address = parse_address(url)
        if address.url != self._own and not any(_within(address, one) for one in self._allowed):
            flag = "--file-root or --allow-store" if address.scheme == "file" else "--allow-store"
            raise StoreError(
                f"the store {address.url} is not one that this broker may use. Leave "
                f"`fragment.stores` out for the cluster's own, or start the brokers with {flag}."
            )

    def is_listed(self, url: str) -> bool:
        """Whether the operator named this very store, rather than one that holds it."""
        address = parse_address(url)
        return address.url == self._own or address in self._allowed


def under_root(url: str, file_root: str) -> str:
    if not file_root or not url.lower().startswith("file:"):
        return url
    # Parsing resolves any ".." against "/", so what is left cannot climb out of the root.
    address = parse_address(url)
    return dataclasses.replace(address, folder=parse_address(file_root).folder + address.folder).url


def _within(address: Address, allowed: Address) -> bool:
    def decisive(one: Address) -> dict[str, str]:
        return {name: value for name, value in one.options.items() if name not in _HARMLESS_OPTIONS}

    return (
        (address.scheme, address.host) == (allowed.scheme, allowed.host)
        and address.folder.startswith(allowed.folder)
        and decisive(address) == decisive(allowed)
    )


def _split(text: str) -> list[str]:
    return [word.strip() for word in re.split(r"[,\n]", text) if word.strip()]
