"""Every page's examples, in order, in an empty folder."""

import contextlib

import pytest

from tests.system.docs.givens import givens_of
from tests.system.docs.pages import PAGES, examples_in, name_of
from tests.system.docs.reader import Reader

# These start JVMs or servers for longer than `make test` can spare.
LONG = (
    "README.md",
    "docs/guides/operations.md",
    "docs/guides/spark.md",
    "docs/reference/consumer-stores.md",
    "docs/reference/consumers.md",
    "docs/reference/gazette.md",
    "docs/reference/lake.md",
    "docs/reference/operations.md",
    "docs/reference/pipelines.md",
    "docs/reference/security.md",
    "docs/reference/spark.md",
    "docs/reference/testing.md",
)


def pages():
    for page in PAGES:
        name, examples = name_of(page), examples_in(page.read_text())
        if run := [example for example in examples if not example.why_not_run]:
            marks = [pytest.mark.long, pytest.mark.timeout(900)] if name in LONG else []
            yield pytest.param(name, run, id=name, marks=marks)


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader


@pytest.mark.parametrize(("page", "examples"), list(pages()))
def test_the_examples_do_what_the_page_says(reader, page, examples):
    with givens_of(page, reader):
        for example in examples:
            reader.follow(example)


@pytest.mark.parametrize(
    "example",
    [
        "```sh\nfalse\ntrue\n```",
        "```console\n$ echo one\ntwo\n```",
        "```python\nprint(1)  # 2\n```",
        "```python\n1 / 0\n```",
        "```yaml\nname: unused\n```",
    ],
)
def test_a_wrong_example_is_caught(reader, example):
    [example] = examples_in(example)
    with pytest.raises(AssertionError):
        reader.follow(example)
