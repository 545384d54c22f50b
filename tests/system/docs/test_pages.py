"""The manual's links lead somewhere, and it names the product as it is."""

import re
import shlex

import pytest
from typer.core import TyperGroup

from newsreel.cli.app import _build
from newsreel.model import formats
from tests.system.api.surface import SNAPSHOT
from tests.system.docs.pages import PAGES, ROOT, examples_in, name_of, prose_of

COMMANDS = _build("")
OTHER_PROGRAMS_FLAGS = {
    "docs/contributing.md": ("--no-sync",),
    "docs/reference/etcd.md": (
        "--auto-compaction-retention",
        "--client-cert-auth",
        "--max-request-bytes",
        "--max-txn-ops",
    ),
    "docs/reference/gazette.md": ("--gazette",),
    "docs/reference/spark.md": ("--py-files",),
    "docs/reference/testing.md": ("--brokers",),
}


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page.read_text())):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {to for to, _ in links_in(page) if to in PAGES and to not in reached}
    assert set(PAGES) - set(reached) == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_and_flag_on_a_page_exists(page):
    """This covers the prose too, and the examples that are not run."""
    text = page.read_text()
    shells = [each for each in examples_in(text) if each.language in ("sh", "console")]
    scripts = "\n".join(command for each in shells for command, _ in each.commands())
    typed = re.findall(r"(?m)(?:^|\| |\$\()newsreel ([^|&>#)\n]*)", scripts.replace("\\\n", ""))
    quoted = re.findall(r"`newsreel ([a-z][^`]*)`", prose_of(text))
    # Prose often leaves the program's name out.
    quoted += re.findall(rf"`((?:{'|'.join(COMMANDS.commands)}) [a-z-][^`]*)`", prose_of(text))
    for line in [*typed, *quoted]:
        command, words = COMMANDS, shlex.split(re.sub(r"\"[^\"]*(\"|$)|'[^']*('|$)", "", line))
        while isinstance(command, TyperGroup) and words and words[0].islower():
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if re.fullmatch(r"--?[a-z-]+", word)} - {
            "-",
            "--help",
        } <= flags, line


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_flag_that_is_named_without_its_command_exists(page):
    known = {*re.findall(r"--[\w-]+", SNAPSHOT.read_text()), "--help"}
    known.update(OTHER_PROGRAMS_FLAGS.get(name_of(page), ()))
    quoted = " ".join(re.findall(r"`([^`]+)`", prose_of(page.read_text())))
    # One that ends in … stands for all that begin so.
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*+(?!…)", quoted))
    assert named - known == set()


def test_the_manual_mentions_every_public_name_and_flag():
    manual = set(re.findall(r"--[\w-]+|\w+", "\n".join(page.read_text() for page in PAGES)))
    surface = SNAPSHOT.read_text()
    names = re.findall(
        r"(?m)^(?:class |enum |  (?:async )?)newsreel\.(?:\w+\.)*([A-Za-z]\w*)", surface
    )
    assert {*names, *re.findall(r"--[\w-]+", surface)} - manual == set()


def test_every_stored_format_is_listed():
    page = (ROOT / "docs/reference/compatibility.md").read_text().partition("## Stored formats")[2]
    versioned = {name for name, value in vars(formats).items() if type(value) is formats.Format}
    assert set(re.findall(r"`([A-Z_]+)`", page)) == versioned


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_module_that_a_page_names_exists(page):
    named = set(re.findall(r"`((?:[a-z_]+/)+[a-z_]+\.py)`", prose_of(page.read_text())))
    homes = (ROOT, ROOT / "src/newsreel")
    assert [one for one in sorted(named) if not any((at / one).exists() for at in homes)] == []
