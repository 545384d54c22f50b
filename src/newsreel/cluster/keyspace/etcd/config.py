"""How to reach etcd. Importing this costs nothing, unlike importing the client."""

import dataclasses
import os
import urllib.parse
from collections.abc import Sequence

from newsreel.model.errors import InvalidInputError

__all__ = ["EtcdConfig"]

_DEFAULT_PORT = 2379


@dataclasses.dataclass(frozen=True)
class EtcdConfig:
    """`endpoints` are client URLs of one etcd cluster. All of newsreel's keys lie under `prefix`.

    A bare host gets etcd's usual port, and https if any certificate is given.
    """

    endpoints: Sequence[str]
    prefix: str = "/newsreel/"
    ca_file: str | os.PathLike[str] | None = None
    cert_file: str | os.PathLike[str] | None = None
    key_file: str | os.PathLike[str] | None = None
    user: str | None = None
    password: str | None = dataclasses.field(default=None, repr=False)
    timeout_seconds: float = 5.0

    def __post_init__(self) -> None:
        given = self.endpoints.split(",") if isinstance(self.endpoints, str) else self.endpoints
        urls = tuple(dict.fromkeys(self._url(each.strip()) for each in given if each.strip()))
        if not urls:
            raise InvalidInputError("no etcd is named. Give its URL, as in http://127.0.0.1:2379.")
        if self.key_file and not self.cert_file:
            raise InvalidInputError("a key for etcd is given without its certificate. Give both.")
        if bool(self.user) != (self.password is not None):
            raise InvalidInputError("etcd's user and password go together. Give both, or neither.")
        object.__setattr__(self, "endpoints", urls)
        # Without the slash, the cluster at /a would see the keys of the one at /ab.
        object.__setattr__(self, "prefix", self.prefix.removesuffix("/") + "/")

    def _url(self, endpoint: str) -> str:
        if "@" in endpoint:
            raise InvalidInputError(
                "etcd's URL holds a user name. Give the user and password as options instead."
            )
        has_certificates = bool(self.ca_file or self.cert_file)
        scheme = "" if "://" in endpoint else "https://" if has_certificates else "http://"
        try:
            parts = urllib.parse.urlsplit(scheme + endpoint)
            port = parts.port or (_DEFAULT_PORT if scheme else None)
            valid = parts.scheme in ("http", "https") and parts.hostname and not parts.query
        except ValueError:
            valid = False
        if not valid or parts.path.strip("/"):
            raise InvalidInputError(
                f"{endpoint!r} is not a URL of etcd. Write it like http://127.0.0.1:2379."
            )
        if has_certificates and parts.scheme == "http":
            raise InvalidInputError(
                f"certificates are given for etcd, but {endpoint} would not use them. Use https://."
            )
        return f"{parts.scheme}://{parts.netloc}" + (f":{port}" if port != parts.port else "")
