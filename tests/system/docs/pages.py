"""The manual's pages, and the examples in them. docs/contributing.md says how to write those."""

import dataclasses
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"(?ms)^(?:<!-- not run: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$")


@dataclasses.dataclass(frozen=True)
class Example:
    language: str
    text: str
    why_not_run: str

    @property
    def file_name(self):
        found = re.match(r"# ([\w/-]+\.(?:py|yaml|csv|sql))\n", self.text)
        return found and found[1]

    def commands(self):
        """Each command of a shell example, with the output that is shown for it."""
        if self.language == "sh":
            return [(self.text, "")]
        text = self.text.replace("\n> ", "\r")
        steps = re.findall(r"(?m)^\$ ([^\n]*)\n((?:(?!\$ )[^\n]*\n)*)", text)
        return [(command.replace("\r", "\n"), shown) for command, shown in steps]


def name_of(page):
    return str(page.relative_to(ROOT))


def examples_in(text):
    blocks = (Example(language, body, why) for why, language, body in _BLOCK.findall(text))
    return [block for block in blocks if block.language in ("sh", "console", "python", "yaml")]


def prose_of(text):
    return _BLOCK.sub("", text)
