"""How Spark's Python processes reach the brokers, and with which rights."""

import dataclasses
import os
import time
from typing import Any, Self

from pyspark import TaskContext
from pyspark.sql import SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.spark.jvm.sessions import running_context
from newsreel.spark.workers.driver import Driver
from newsreel.spark.workers.grants import Grant, Scope, issue
from newsreel.spark.workers.process import shared_client
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import Capability

_TLS_FILES = ("ca_file", "cert_file", "key_file")

_registered: dict[str, "Brokers"] = {}


class Brokers(str):
    """A URL that takes a token for its `scope` along when it is pickled, but not when printed.

    Spark shows and saves options and settings, so the token must not be one. The driver's own
    token and keys are never pickled: the processes that plan and commit ask the `driver`.
    """

    credentials: Credentials
    driver: Driver | None
    scope: Scope | None
    _grant: Grant | None = None

    def __new__(
        cls,
        url: str,
        credentials: Credentials,
        driver: Driver | None = None,
        scope: Scope | None = None,
    ) -> Self:
        self = super().__new__(cls, url)
        self.credentials, self.driver, self.scope = credentials, driver, scope
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        given = {name: getattr(self.credentials, name) for name in _TLS_FILES}
        files = {name: os.path.abspath(os.path.expanduser(p)) for name, p in given.items() if p}
        has_token = bool(self.credentials.bearer())
        grant = self._granted() if has_token else None
        return _arrived, (str(self), files, self.driver, self.scope, has_token, grant)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def _granted(self) -> Grant | None:
        if self.scope is None or (self._grant and time.time() < self._grant.renew_at):
            return self._grant
        if context := running_context():
            self._grant = issue(context, str(self), self.credentials, self.scope)
        elif self.driver and self.driver.is_near:
            self._grant = self.driver.access(str(self), self.scope)
        return self._grant


def _arrived(
    url: str,
    files: dict[str, Any],
    driver: Driver | None,
    scope: Scope | None,
    has_token: bool,
    grant: Grant | None,
) -> Brokers:
    here = {name: path for name, path in files.items() if os.path.exists(path)}
    credentials = dataclasses.replace(Credentials.from_environment(), **here)
    if has_token and TaskContext.get() is None and driver and driver.is_near:
        brokers = Brokers(url, credentials.with_token(_DriversToken(driver, url)), driver, scope)
    else:
        brokers = Brokers(url, credentials.with_token(grant), driver, scope)
    brokers._grant = grant
    return brokers


@dataclasses.dataclass(frozen=True)
class _DriversToken:
    driver: Driver
    url: str

    def __call__(self) -> str:
        return str(self.driver.access(self.url, None))


def serve(spark: SparkSession, url: str, credentials: Credentials) -> Brokers:
    """These brokers, with a driver that answers for them until this process ends."""

    def access(asked: str, scope: Scope | None) -> str | Grant | None:
        own = credentials if asked == url else Credentials.from_environment()
        return own.bearer() if scope is None else issue(spark.sparkContext, asked, own, scope)

    return Brokers(url, credentials, Driver.serve(spark, access))


def remember(brokers: Brokers) -> None:
    """Let the plain URL of these brokers stand for them in this process."""
    _registered[str(brokers)] = brokers


def brokers_at(url: str, unless: str | None = None) -> Brokers:
    """The brokers at `url`, or at `unless` if that is given. Only their own token goes to them."""
    known = url if isinstance(url, Brokers) else _registered.get(url)
    known = known or Brokers(url, Credentials.from_environment())
    if not unless or unless == url:
        return known
    return Brokers(unless, Credentials.from_environment(), known.driver)


def for_tasks(url: str, capabilities: Capability, selector: str) -> Brokers:
    """The same brokers, at which the tasks that get them may do only this."""
    known = brokers_at(url)
    return Brokers(str(known), known.credentials, known.driver, Scope(capabilities, selector))


def client_for(broker: str) -> BlockingJournalClient:
    return shared_client(str(broker), brokers_at(broker).credentials)
