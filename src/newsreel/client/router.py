"""Finds the broker for a request, and tries again until the client's timeout."""

import asyncio
from typing import TypeVar

from newsreel.model.environment import SYSTEM, Environment
from newsreel.model.errors import NewsreelError, UnavailableError
from newsreel.wire import messages as wire
from newsreel.wire.addresses import parse_addresses, uses_tls
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.errors import InDoubtError, MovedError, for_caller, is_transient
from newsreel.wire.link import Link, LinkPool

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.2
# A mistyped address should fail sooner than an outage of brokers that once answered.
_FIRST_CONTACT_SECONDS = 5.0
_MAX_KNOWN_BROKERS = 64


class Router:
    def __init__(
        self, url: str, timeout: float, credentials: Credentials, env: Environment = SYSTEM
    ) -> None:
        self.timeout = timeout
        self.env = env
        self.links = LinkPool(credentials)
        self.seeds = parse_addresses(url)
        self.url = ",".join(self.seeds)
        self.only_tls = all(map(uses_tls, self.seeds))
        self.contacted = False
        self._known = list(self.seeds)
        self._routes: dict[str, str] = {}

    async def close(self) -> None:
        await self.links.close()

    def url_for(self, journal: str) -> str:
        return self._routes.get(journal) or self._known[0]

    def learn(self, journal: str, url: str) -> None:
        self._routes[journal] = url
        if url not in self._known:
            self._known.append(url)
        if len(self._known) > len(self.seeds) + _MAX_KNOWN_BROKERS:
            self._known.remove(next(old for old in self._known if old not in self.seeds))

    def avoid(self, journal: str, url: str) -> None:
        self._routes.pop(journal, None)
        if url in self._known:
            self._known.remove(url)
            self._known.append(url)

    async def call(self, call: wire.Call, result_type: type[T], journal: str = "") -> T:
        """Make a call that is safe to repeat."""
        attempts = Attempts(self, journal)
        is_long_poll = isinstance(call, wire.ViewCluster) and call.after is not None
        grace = 1 + (wire.LONG_POLL_SECONDS if is_long_poll else 0)
        while True:
            try:
                async with asyncio.timeout(attempts.remaining + grace):
                    return await (await attempts.link()).call(call, result_type)
            except TimeoutError:
                raise attempts.give_up() from None
            except NewsreelError as error:
                await attempts.failed(error)


class Attempts:
    """The tries of one operation: where to go next, how long to pause, and when to stop."""

    def __init__(self, router: Router, journal: str, *, learn: bool = True) -> None:
        self.error: NewsreelError | None = None
        self._router = router
        self._journal = journal
        self._learn = learn
        self._url = router.url_for(journal)
        self.progressed()

    def progressed(self) -> None:
        self._began = self._router.env.monotonic()
        self._failures = 0
        self.error = None

    @property
    def remaining(self) -> float:
        return self._began + self._router.timeout - self._router.env.monotonic()

    async def link(self) -> Link:
        link = await self._router.links.get(self._url)
        self._router.contacted = True
        return link

    async def failed(self, error: NewsreelError) -> None:
        """Return when it is time for the next try, or raise if there is to be none."""
        if not is_transient(error):
            raise error
        router = self._router
        if isinstance(error, MovedError) and not uses_tls(error.url) and router.only_tls:
            error = UnavailableError(
                f"the broker at {error.url} has no TLS, and this client was given only https:// "
                "addresses. Give that broker a certificate."
            )
        if isinstance(error, MovedError):
            self._url = error.url
            if self._learn:
                router.learn(self._journal, error.url)
        else:
            router.avoid(self._journal, self._url)
            self._url = router.url_for(self._journal)
        if self.error is None or _interest(error) >= _interest(self.error):
            # Its traceback holds the frame that holds this, and with it the request's bytes.
            self.error = error.with_traceback(None)
        self._failures += 1
        tried_all = self._failures >= len(router.seeds)
        unheard = (
            not router.contacted
            and self._router.env.monotonic() - self._began > _FIRST_CONTACT_SECONDS
        )
        if self.remaining <= 0 or (unheard and tried_all):
            raise self.give_up()
        if self._failures > 2:
            pause = _FIRST_PAUSE_SECONDS * 1.5 ** min(self._failures - 3, 20)
            await asyncio.sleep(
                min(pause, _LONGEST_PAUSE_SECONDS) * self._router.env.random.uniform(0.5, 1)
            )

    def give_up(self) -> NewsreelError:
        # A broker that is cut off may answer pings and nothing else.
        self._router.avoid(self._journal, self._url)
        if self.error is not None:
            return for_caller(self.error)
        return UnavailableError(
            f"the broker at {self._url} did not answer within {self._router.timeout:g} s. "
            "Check its log, or raise the client's timeout."
        )


def _interest(error: NewsreelError) -> int:
    """A broker's own account of what is wrong says more than a redirect or a dead socket."""
    if isinstance(error, MovedError | InDoubtError):
        return 0
    return 1 if type(error) is UnavailableError else 2
