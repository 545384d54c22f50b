"""Whatever users wrote reaches a terminal as text."""

import contextlib
import os
import pty

import pytest

from tests.support.site import HOSTILE, MARKUP, ODD_NAME, SPELT_OUT

SHOWN = {
    "brokers list": SPELT_OUT,
    "tables list": SPELT_OUT,
    "shards list": MARKUP,
    "journals list": ODD_NAME,
    "journals read raw/text": SPELT_OUT,
    "journals read -l table=odd": MARKUP,
    "journals list -o yaml": MARKUP,
    "brokers list -o json": MARKUP,
    f"journals fragments {HOSTILE.replace(' ', '')}": "<imgsrc",
}


@pytest.mark.parametrize("command", SHOWN, ids=lambda command: command[:28])
def test_markup_and_escapes_show_as_text(site, command):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as output:
        process = site.start(*command.split(), stdout=terminal, stderr=terminal)
        os.close(terminal)
        shown = b""
        # A terminal whose other end has closed answers with an error.
        with contextlib.suppress(OSError):
            while piece := output.read(65536):
                shown += piece
        process.wait()
    text = shown.decode()
    assert SHOWN[command] in text
    assert all(line.isprintable() for line in text.split("\r\n"))
