"""The token that one connection goes by, from its first until it lapses or is renewed."""

from collections.abc import Callable

from newsreel.broker.context import Context
from newsreel.broker.server.rights import Rights
from newsreel.model.errors import NewsreelError, NotAllowedError, UnauthenticatedError
from newsreel.wire import messages as wire
from newsreel.wire.auth.tokens import EVERY, Capability, Claims

_NO_CLAIMS = Claims(Capability(0))


class Admission:
    """`refusal` says why it has had no good token since `refused_at`, if it has none."""

    def __init__(self, context: Context, on_new_rights: Callable[[], None]) -> None:
        self.token = ""
        self.rights = Rights(context, _NO_CLAIMS)
        self.refusal: UnauthenticatedError | None = None
        self.refused_at = 0.0
        self._context = context
        self._on_new_rights = on_new_rights

    def authorize(self, token: str) -> None:
        """A token that is refused raises, and leaves the last one in force."""
        claims = self._context.gate.verify(token)
        self.token = token
        self._adopt(claims, None)

    def narrow(self, call: wire.Narrow) -> str:
        capabilities = Capability(call.capabilities & EVERY.value)
        wanted = Claims(
            capabilities,
            call.selector,
            self._context.env.time() + call.seconds,
            reads=tuple(call.reads),
        )
        return self._context.gate.narrow(self.token, wanted)

    def check_again(self) -> None:
        """The token may have expired, or the broker's keys changed."""
        try:
            claims = self._context.gate.verify(self.token)
        except UnauthenticatedError as error:
            if self.refusal is None:
                self.refused_at = self._context.env.monotonic()
                self._adopt(_NO_CLAIMS, error.with_traceback(None))
        else:
            if claims is not self.rights.claims:
                self._adopt(claims, None)

    def objection(self, message: wire.Message) -> NewsreelError | None:
        """Why a message of this kind is not allowed, whatever its journal."""
        try:
            self.rights.check_kind(message)
        except NotAllowedError as error:
            return self.refusal or error
        return None

    def _adopt(self, claims: Claims, refusal: UnauthenticatedError | None) -> None:
        self.rights = Rights(self._context, claims)
        self.refusal = refusal
        self._on_new_rights()
