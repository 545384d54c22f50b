"""Which characters names may hold. The rules are Gazette's, so either side accepts the other's."""

import functools
import re
import unicodedata
from collections.abc import Callable

from newsreel.model.errors import InvalidInputError

TOKEN_PUNCTUATION = "-_+/."
PATH_PUNCTUATION = TOKEN_PUNCTUATION + "=%"
# Stores keep newsreel's own records here, beside the journals' folders.
RESERVED_FOLDER = ".newsreel"
COORDINATORS_FOLDER = f"{RESERVED_FOLDER}/coordinators/"
MAX_NAME_BYTES = 512
_MAX_PATH_PART_BYTES = 255


@functools.cache
def _usual(punctuation: str) -> Callable[[str], object]:
    return re.compile(f"[0-9A-Za-z{re.escape(punctuation)}]*").fullmatch


def check_text(what: str, text: object, punctuation: str, shortest: int, longest: int) -> None:
    if not isinstance(text, str):
        raise InvalidInputError(f"{what} must be text, not {text!r}.")
    # Large catalogs are checked on a broker's loop, so only unusual text takes a step a character.
    usual = len(text) > longest or _usual(punctuation)(text)
    for character in () if usual else text:
        if character not in punctuation and unicodedata.category(character)[0] not in "LN":
            raise InvalidInputError(
                f"{what} {text[:80]!r} holds {character!r}. "
                f"Use only letters, digits and {' '.join(punctuation)}"
            )
    size = len(text.encode(errors="surrogatepass"))
    if not shortest <= size <= longest:
        raise InvalidInputError(
            f"{what} {text[:80]!r} is {size} bytes long. Use {shortest} to {longest} bytes."
        )


def check_clean_path(what: str, path: str, shortest: int = 1) -> None:
    check_text(what, path, PATH_PUNCTUATION, shortest, MAX_NAME_BYTES)
    for part in path.split("/"):
        if part in ("", ".", ".."):
            raise InvalidInputError(
                f"{what} {path!r} is not a clean path. "
                "Remove any leading, trailing or doubled '/', and any '.' or '..' part."
            )
        if len(part.encode()) > _MAX_PATH_PART_BYTES:
            raise InvalidInputError(
                f"{what} {path[:80]!r} has a part longer than {_MAX_PATH_PART_BYTES} bytes, "
                "which no folder can be named. Split it with '/'."
            )


def is_internal(journal: str) -> bool:
    """Whether it is one of the brokers' own, which users neither see nor write."""
    return journal.startswith(COORDINATORS_FOLDER)


def check_journal_name(name: str) -> None:
    check_clean_path("journal name", name, shortest=4)
    if name.split("/")[0] == RESERVED_FOLDER and not is_internal(name):
        raise reserved_name(name)


def reserved_name(name: str) -> InvalidInputError:
    return InvalidInputError(
        f"journal name {name!r} starts with {RESERVED_FOLDER!r}, which stores reserve. "
        "Choose another name."
    )


def check_zone(what: str, zone: str) -> None:
    check_text(what, zone, TOKEN_PUNCTUATION, 1, 32)
