"""The status and the header of an answer about one journal."""

from newsreel.gateway.client import DoorClient
from newsreel.gateway.gazette.messages import Message
from newsreel.gateway.gazette.routes import ProcessId, route_of
from newsreel.gateway.gazette.statuses import status_for
from newsreel.gateway.gazette.values import header_message, revision_asked
from newsreel.model.errors import NewsreelError
from newsreel.model.values import Location


class RefusalError(NewsreelError):
    """A refusal that only Gazette's protocol knows. Its message is the name of the status."""


class Resolution:
    def __init__(self, client: DoorClient, me: ProcessId) -> None:
        self.me = me
        self._client = client
        self._location: Location | None = None
        self._header_sent = False

    async def locate(self, name: str, request: Message) -> Location:
        self._location = await self._client.locate(name, revision_asked(self.me, request))
        return self._location

    def status(self, error: NewsreelError) -> str:
        """An error that has none is raised again, and fails the call."""
        status = str(error) if isinstance(error, RefusalError) else status_for(error)
        if status is None:
            raise error
        return status

    async def header(self) -> Message:
        """None after the first time: only the first frame of a stream has one."""
        if self._header_sent:
            return None
        self._header_sent = True
        if self._location is None:
            return header_message(self.me, await self._client.revision())
        return header_message(self.me, self._location.revision, route_of(self._location))
