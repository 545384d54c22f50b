"""Gazette's signed tokens: what one allows, and the keys that sign and check it."""

import base64
import contextlib
import enum
import hashlib
import math
import secrets
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from newsreel.model.errors import (
    ForbiddenError,
    InvalidInputError,
    UnauthenticatedError,
    suggestion,
)
from newsreel.model.labels import Labels
from newsreel.model.selector import Selector, Term
from newsreel.wire.auth.watched import Watched, read_secret

MAX_TOKEN_BYTES = 8000
# Not a key: it admits callers who have no token, while a running cluster takes up keys.
ADMIT_ALL = "AA=="

_ALGORITHMS = ("HS256", "HS384")
_NEW_KEY_BYTES = 48
_CLOCK_SKEW_SECONDS = 5
_REMEMBERED_TOKENS = 1024


class Capability(enum.IntFlag):
    LIST = 2
    APPLY = 4
    READ = 8
    APPEND = 16
    REPLICATE = 32

    @classmethod
    def parse(cls, text: str) -> "Capability":
        """Read names such as `list,read`. `all` is every one that a client can use."""
        known = {name.lower(): one for name, one in cls.__members__.items()} | {"all": CLIENT}
        found = cls(0)
        for word in text.lower().replace(",", " ").split() or [""]:
            if word not in known:
                raise InvalidInputError(
                    f"{word!r} is not a capability.{suggestion(word, known)} "
                    f"Choose from {', '.join(known)}."
                )
            found |= known[word]
        return found

    @property
    def names(self) -> list[str]:
        return [name.lower() for name, one in Capability.__members__.items() if one & self]


CLIENT = Capability.LIST | Capability.APPLY | Capability.READ | Capability.APPEND
EVERY = CLIENT | Capability.REPLICATE


@dataclass(frozen=True)
class Claims:
    """Some capabilities over what `selector` matches, until the unix time `expires`.

    The journals in the folders `reads` may be listed and read too. Gazette ignores that claim.
    """

    capabilities: Capability
    selector: Selector = field(default_factory=Selector)
    expires: float = math.inf
    subject: str = ""
    reads: tuple[str, ...] = ()

    @property
    def unrestricted(self) -> bool:
        return not (self.selector.include or self.selector.exclude)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.expires - time.time())

    def allows(self, wanted: Capability) -> bool:
        """Whether it has any of these capabilities. To want none is to be allowed."""
        return not wanted or bool(self.capabilities & wanted)

    def require(self, wanted: Capability) -> None:
        if not self.allows(wanted):
            raise ForbiddenError(
                f"the token lacks the capability {' or '.join(map(str.upper, wanted.names))}. "
                "Ask for one that has it: see `newsreel tokens create --help`."
            )

    def covers(self, labels: Labels) -> bool:
        """`labels` are those of a journal with its `name`, or of a shard with its `id`."""
        return self.selector.matches(labels)


UNCHECKED = Claims(EVERY)
# Gives a token's claims, or raises UnauthenticatedError.
Verifier = Callable[[str], Claims]


class Keys:
    """Keys in base64, separated by commas or white space. The first signs, and any verifies."""

    def __init__(self, text: str, source: str = "the list of keys") -> None:
        self.words = words = [word.strip("\"'") for word in text.replace(",", " ").split()]
        self.admits_all = ADMIT_ALL in words
        self._secrets = [
            _decode_key(word, f"key {number} in {source}")
            for number, word in enumerate(words, 1)
            if word != ADMIT_ALL
        ]
        if not self._secrets:
            raise InvalidInputError(f"{source} holds no key. Make one with `newsreel keys create`.")
        self._verified: dict[str, Claims] = {}

    @classmethod
    def watch(cls, text: str | None, path: Path | None) -> "Watched[Self]":
        """The keys in the file `path` as it changes, or else those of `text`."""
        if path is None:
            return Watched([], lambda: cls(text or ""))
        return Watched([path], lambda: cls(read_secret(path, "keys"), str(path)))

    @property
    def shortest_bytes(self) -> int:
        return min(map(len, self._secrets))

    def sign(self, claims: Claims, *, like: str = "") -> str:
        """With the key of the token `like`, if given, so that removing that key ends both."""
        import jwt

        secret = self._check_signature(like)[1] if like else self._secrets[0]
        payload: dict[str, Any] = {
            "cap": int(claims.capabilities),
            "sel": {
                "include": _label_set(claims.selector.include),
                "exclude": _label_set(claims.selector.exclude),
            },
            "exp": math.ceil(claims.expires),
        }
        if claims.subject:
            payload["sub"] = claims.subject
        if claims.reads:
            payload["reads"] = claims.reads
        with warnings.catch_warnings(action="ignore"):  # A server warns of a short key, once.
            token = jwt.encode(payload, secret, _ALGORITHMS[0])
        if len(token) > MAX_TOKEN_BYTES:
            raise InvalidInputError(
                f"a token holds at most {MAX_TOKEN_BYTES} bytes. Shorten its selector."
            )
        return token

    def verify(self, token: str) -> Claims:
        """Raises UnauthenticatedError, which never repeats the token."""
        if not token:
            if self.admits_all:
                return UNCHECKED
            raise missing_token()
        claims = self._verified.get(token) or self._check_signature(token)[0]
        if not claims.seconds_left:
            raise expired_token()
        if len(self._verified) >= _REMEMBERED_TOKENS:
            self._verified.clear()
        self._verified[token] = claims
        return claims

    def _check_signature(self, token: str) -> tuple[Claims, bytes]:
        import jwt

        check_token_size(token)
        for secret in self._secrets if token.isascii() else ():
            try:
                with warnings.catch_warnings(action="ignore"):
                    options: Any = {"verify_exp": False, "verify_aud": False}
                    payload = jwt.decode(
                        token, secret, _ALGORITHMS, options, leeway=_CLOCK_SKEW_SECONDS
                    )
                return _claims(msgspec.convert(payload, _Payload)), secret
            except jwt.ImmatureSignatureError:
                raise UnauthenticatedError(
                    "the token is not valid yet. Check the clocks of its maker and of the server."
                ) from None
            except msgspec.ValidationError as error:
                raise UnauthenticatedError(f"the token's claims are malformed: {error}.") from None
            except (jwt.PyJWTError, RecursionError, ValueError, TypeError, OverflowError):
                continue
        raise UnauthenticatedError(
            "the token was not signed with any of this server's keys. Ask for a new one."
        )


def new_key() -> str:
    return base64.b64encode(secrets.token_bytes(_NEW_KEY_BYTES)).decode()


def key_id(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:8]


def unverified_claims(token: str) -> Claims | None:
    """What a token says of itself, for its own holder. None if it is not one of ours."""
    with contextlib.suppress(ValueError, IndexError, msgspec.DecodeError):
        payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return _claims(msgspec.json.decode(payload, type=_Payload))
    return None


def check_token_size(token: str) -> None:
    if len(token) > MAX_TOKEN_BYTES:
        raise UnauthenticatedError(
            f"a token holds at most {MAX_TOKEN_BYTES} bytes. Ask for one with a shorter selector."
        )


def missing_token() -> UnauthenticatedError:
    return UnauthenticatedError(
        "this server needs a token. Give one with --token-file or NEWSREEL_TOKEN, "
        "or over HTTP as 'Authorization: Bearer TOKEN'."
    )


def expired_token() -> UnauthenticatedError:
    return UnauthenticatedError(
        "the token has expired. Ask for a new one. A client that is given a token's file "
        "takes up each new one that is put there."
    )


# A misspelt field in a selector would widen it to everything, so none is ignored.
class _Label(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: str = ""
    prefix: bool = False


class _LabelSet(msgspec.Struct, forbid_unknown_fields=True):
    labels: list[_Label] | None = None


class _Selector(msgspec.Struct, forbid_unknown_fields=True):
    include: _LabelSet | None = None
    exclude: _LabelSet | None = None


class _Payload(msgspec.Struct):
    exp: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    cap: Annotated[int, msgspec.Meta(ge=0)] = 0
    sel: _Selector | None = None
    sub: str = ""
    reads: tuple[Annotated[str, msgspec.Meta(pattern="./$")], ...] = ()


def _claims(payload: _Payload) -> Claims:
    def terms(given: _LabelSet | None) -> tuple[Term, ...]:
        labels = (given.labels if given else None) or ()
        # gazctl signs its selector as it was typed, where `prefix` is short for `name:prefix`.
        return tuple(
            Term("name", label.value, True)
            if label.name == "prefix"
            else Term(label.name, label.value, label.prefix)
            for label in labels
        )

    given = payload.sel or _Selector()
    selector = Selector(terms(given.include), terms(given.exclude))
    capabilities = Capability(payload.cap & EVERY.value)
    return Claims(capabilities, selector, payload.exp, payload.sub, payload.reads)


def _label_set(terms: tuple[Term, ...]) -> dict[str, Any]:
    # Gazette's matching walks labels in this order.
    ordered = sorted(terms, key=lambda term: (term.name, term.value))
    return {"labels": [msgspec.structs.asdict(term) for term in ordered] or None}


def _decode_key(word: str, which: str) -> bytes:
    with contextlib.suppress(ValueError):
        if secret := base64.b64decode(word, validate=True):
            return secret
    raise InvalidInputError(f"{which} is not base64. Make keys with `newsreel keys create`.")
