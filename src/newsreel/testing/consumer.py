"""`newsreel consume` as a child process."""

import http.client
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from newsreel.consumer.queries import QueryError
from newsreel.testing.process import ServerProcess
from newsreel.testing.security import Secrets
from newsreel.wire.auth.credentials import Credentials

_READY = re.compile(r"with queries at (https?://[^\s\"]+)")
_QUERY_SECONDS = 120.0


class ConsumerProcess(ServerProcess):
    """Runs `application`, given as MODULE:APP or FILE.py:APP, with its log beside `folder`.

    `url` is set once it is ready, which its shards may not be yet.
    """

    def __init__(
        self,
        application: str,
        folder: str | os.PathLike[str],
        *,
        broker: str,
        etcd: str | None = None,
        zone: str | None = None,
        id: str | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
        secrets: Secrets | None = None,
    ) -> None:
        self.folder = Path(folder).absolute()
        super().__init__(Path(f"{self.folder}.log"), args=args, env=env, prefix=prefix)
        self.application = application
        self.broker = broker
        self.etcd = etcd
        self.zone = zone
        self.id = id
        self.secrets = secrets
        self.url = ""
        self._logged = 0

    def _command(self) -> list[str]:
        options = {
            "--listen": "127.0.0.1:0",
            "--dir": self.folder,
            "--broker": self.broker,
            "--etcd": self.etcd,
            "--zone": self.zone,
            "--id": self.id,
        }
        given = [f"{option}={value}" for option, value in options.items() if value is not None]
        given += self.secrets._server_args() if self.secrets else []
        return [sys.executable, "-m", "newsreel", "consume", self.application, *given]

    def _before_start(self) -> None:
        self._logged = len(self.output()) if self.log.exists() else 0

    def is_ready(self) -> bool:
        if found := _READY.search(self.output(), self._logged):
            self.url = found[1]
        return found is not None

    def query(self, path: str, body: Any = None, /, **parameters: Any) -> Any:
        """A query's JSON; QueryError has any other status. `after="head"` waits for all input."""
        credentials = self.secrets.credentials() if self.secrets else Credentials()
        return ask(self.url, path, body, parameters, credentials)


def ask(
    url: str, path: str, body: Any, parameters: Mapping[str, Any], credentials: Credentials
) -> Any:
    parts = urllib.parse.urlsplit(url)
    connection = (
        http.client.HTTPSConnection(
            parts.netloc, timeout=_QUERY_SECONDS, context=credentials.ssl_context()
        )
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=_QUERY_SECONDS)
    )
    target = urllib.parse.quote(path, safe="/%?&=*:")
    if parameters:
        target += ("&" if "?" in path else "?") + urllib.parse.urlencode(parameters, doseq=True)
    headers = {"Authorization": f"Bearer {token}"} if (token := credentials.bearer()) else {}
    try:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, target, data, headers)
        response = connection.getresponse()
        answer = response.read()
    finally:
        connection.close()
    if response.status != 200:
        raise QueryError(answer.decode(errors="replace").strip(), response.status)
    return json.loads(answer)
