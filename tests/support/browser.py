"""Firefox without a window, driven over WebDriver BiDi, and kept from every other machine."""

import asyncio
import contextlib
import itertools
import json
import shutil
import socket

import aiohttp

from newsreel.programs.tools import find_program
from newsreel.testing import eventually
from newsreel.testing.process import ServerProcess

TAB, ENTER = "\ue004", "\ue007"
# conda-forge's Firefox needs a desktop's libraries: these packages, each with one of its programs.
_LIBRARIES = {"gtk3": "gtk-query-settings", "alsa-lib": "aserver"}
# A page that refreshes may move an element before the click arrives. Such a click is swallowed.
_AIM = """(selector, text) => {
    const wanted = (e) => e?.textContent.includes(text);
    const element = [...document.querySelectorAll(selector)].find(wanted);
    window.missing = true;
    addEventListener("click", (event) => {
        window.missing = !wanted(event.target.closest(selector));
        if (window.missing) event.preventDefault(), event.stopImmediatePropagation();
    }, {capture: true, once: true});
    element.scrollIntoView({block: "center"});
    const box = element.getBoundingClientRect();
    return [box.x + box.width / 2, box.y + box.height / 2];
}"""


def _preferences(proxy_port):
    """All but loopback goes to a proxy that refuses it, and no name is ever looked up."""
    proxies = {}
    for scheme in ("http", "ssl", "socks"):
        proxies |= {
            f"network.proxy.{scheme}": "127.0.0.1",
            f"network.proxy.{scheme}_port": proxy_port,
        }
    return proxies | {
        "network.proxy.type": 1,
        "network.proxy.allow_bypass": False,
        "network.proxy.failover_direct": False,
        "network.dns.disabled": True,
        "network.trr.mode": 5,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "network.http.http3.enable": False,
        "network.notify.checkForProxies": False,
        "network.notify.changed": False,
        "media.peerconnection.enabled": False,
        "fission.autostart": False,
        "dom.ipc.processPrelaunch.enabled": False,
    }


class Firefox(ServerProcess):
    def __init__(self, folder):
        super().__init__(
            folder / "firefox.log", env={"HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"}
        )
        self._profile = folder / "profile"
        self._address = self._profile / "WebDriverBiDiServer.json"
        # Bound and never listening, so that no other process can have its port.
        self._dead_end = socket.socket()
        self._dead_end.bind(("127.0.0.1", 0))

    def __exit__(self, *_):
        self.kill()
        self._dead_end.close()

    def _before_start(self):
        self._profile.mkdir(parents=True)
        preferences = _preferences(self._dead_end.getsockname()[1]).items()
        lines = (
            f"user_pref({json.dumps(key)}, {json.dumps(value)});\n" for key, value in preferences
        )
        (self._profile / "user.js").write_text("".join(lines))
        if not shutil.which("firefox"):
            prefixes = [
                find_program(name, package).parents[1] for package, name in _LIBRARIES.items()
            ]
            self.env["LD_LIBRARY_PATH"] = ":".join(f"{prefix}/lib" for prefix in prefixes)

    def _command(self):
        program = find_program("firefox", "firefox")
        flags = ["--headless", "--no-remote", "--remote-debugging-port=0"]
        return [str(program), *flags, "--profile", str(self._profile), "about:blank"]

    def is_ready(self):
        return self._address.exists() and self._address.read_text().rstrip().endswith("}")

    @contextlib.asynccontextmanager
    async def new_page(self):
        port = json.loads(self._address.read_text())["ws_port"]
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(f"ws://127.0.0.1:{port}/session", max_msg_size=0) as socket,
        ):
            page = Page(socket)
            await page.begin()
            try:
                yield page
            finally:
                await page.end()


class Page:
    """`requests` are the URLs that it has asked for, and `errors` what its scripts have thrown."""

    def __init__(self, socket):
        self.requests = []
        self.errors = []
        self._socket = socket
        self._numbers = itertools.count()

    async def begin(self):
        await self._call("session.new", capabilities={"alwaysMatch": {"acceptInsecureCerts": True}})
        self._context = (await self._call("browsingContext.create", type="tab"))["context"]
        events = ["network.beforeRequestSent", "log.entryAdded"]
        await self._call("session.subscribe", events=events, contexts=[self._context])

    async def end(self):
        await self._on_page("browsingContext.close")
        await self._call("session.end")

    async def go(self, url):
        await self._on_page("browsingContext.navigate", url=url, wait="complete")

    async def resize(self, width, height):
        await self._on_page(
            "browsingContext.setViewport", viewport={"width": width, "height": height}
        )

    async def evaluate(self, expression):
        answer = await self._call(
            "script.evaluate",
            expression=f"(async () => JSON.stringify(await ({expression}) ?? null))()",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    async def texts(self, selector):
        """The text of each element that matches and shows."""
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        shown = f"{matches}.filter(e => e.checkVisibility())"
        return await self.evaluate(f"{shown}.map(e => e.innerText ?? e.textContent)")

    async def until(self, selector, condition=bool):
        """The texts of `selector`, once they meet the condition."""
        found = None

        async def met():
            nonlocal found
            # The page may be between two documents.
            with contextlib.suppress(BrowserError):
                found = await self.texts(selector)
                return condition(found)

        try:
            await eventually(met, timeout=90)
        except TimeoutError:
            whole = await self.texts("body")
            raise AssertionError(f"{selector} has {found}, in {whole}; {self.errors}") from None
        return found

    async def click(self, selector, text=""):
        """With the mouse, on the first element that matches and holds this text."""

        async def hit():
            await self.until(selector, lambda texts: any(text in each for each in texts))
            x, y = await self.evaluate(f"({_AIM})({json.dumps(selector)}, {json.dumps(text)})")
            presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
            await self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])
            # Only a hit can have begun to load another document.
            with contextlib.suppress(BrowserError):
                return not await self.evaluate("window.missing")
            return True

        await eventually(hit, timeout=90, what=f"a click to hit {selector}")

    async def type(self, selector, text):
        """Replace what a field holds, and press Enter."""
        await self.until(selector)
        field = f"document.querySelector({json.dumps(selector)})"
        await self.evaluate(f"({field}.value = {json.dumps(text)}, {field}.focus())")
        await self.press(ENTER)

    async def press(self, key):
        await self._act("key", [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")])

    async def _act(self, device, actions):
        await self._on_page(
            "input.performActions", actions=[{"type": device, "id": device, "actions": actions}]
        )

    async def _on_page(self, method, **parameters):
        return await self._call(method, context=self._context, **parameters)

    async def _call(self, method, **parameters):
        number = next(self._numbers)
        await self._socket.send_json({"id": number, "method": method, "params": parameters})
        async with asyncio.timeout(120):
            while (message := await self._socket.receive_json()).get("id") != number:
                self._note(message)
        if message["type"] == "error":
            raise BrowserError(f"{method}: {message['error']}: {message['message']}")
        return message["result"]

    def _note(self, event):
        if event.get("method") == "network.beforeRequestSent":
            self.requests.append(event["params"]["request"]["url"])
        elif event.get("method") == "log.entryAdded" and event["params"]["level"] == "error":
            self.errors.append(event["params"]["text"])


class BrowserError(Exception):
    pass
