import codecs
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from newsreel.model.errors import InvalidSpecError
from newsreel.model.fragment import Codec
from newsreel.model.spec import Change, Flags, FragmentSpec, JournalSpec
from newsreel.model.spec_yaml import format_specs, parse_specs
from newsreel.model.values import Journal

TREE = """\
name: rides/
comment: Everything about rides.
replication: 2
sync: true
labels:
  - {name: table, value: rides}
  - {name: tag, value: b}
  - {name: tag, value: a}
fragment:
  length: 1MiB
  compression_codec: ZSTANDARD
  stores: [file:///lake/]
  retention: 720h0m0s
children:
  - name: rides/part=001
    revision: 7
    flags: 1
    replication: 0
    sync: no
    labels: {tag: c, city: tromsø}
    fragment: {length: 0, flush_interval: 1h, retention: 0s}
    suspend: {level: FULL, offset: 12}
  - name: rides/old/
    delete: true
    children:
      - name: rides/old/gone
      - name: rides/old/kept
        delete: false
        revision: -1
"""


def parse(text):
    return parse_specs(textwrap.dedent(text), "specs.yaml")


def test_children_inherit_field_by_field():
    shared = {
        "length": 1 << 20,
        "compression_codec": Codec.ZSTANDARD,
        "stores": ("file:///lake/",),
        "retention": 720 * 3600,
    }
    first = JournalSpec(
        "rides/part=001",
        labels={"table": "rides", "tag": "c", "city": "tromsø"},
        replication=2,
        flags=Flags.O_RDONLY,
        sync=False,
        fragment=FragmentSpec(**shared, flush_interval=3600),
    )
    kept = JournalSpec(
        "rides/old/kept",
        labels={"table": "rides", "tag": ("a", "b")},
        replication=2,
        sync=True,
        fragment=FragmentSpec(**shared),
    )
    assert parse(TREE) == [
        Change(first.name, first, 7, head=12, emptied=True),
        Change("rides/old/gone", None),
        Change(kept.name, kept),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "name: a/bc",
        '{"name": "a/bc"}',
        "- name: a/bc",
        "---\nname: a/bc\n---\n",
        "children: [{name: a/bc}]",
        "name: a/bc\nlabels:\nfragment:\nflags: NOT_SPECIFIED\nreplication: 0",
        "name: a/bc\nfragment: {flush_interval: 0, compression_codec: INVALID, stores: []}",
    ],
)
def test_only_the_name_is_required(text):
    assert parse(text) == [Change("a/bc", JournalSpec("a/bc"))]


@pytest.mark.parametrize(
    "saved",
    [
        TREE.encode("utf-8-sig"),
        TREE.encode("utf-16"),
        codecs.BOM_UTF16_BE + TREE.encode("utf-16-be"),
        TREE.encode("utf-32"),
        TREE.replace("\n", "\r\n").encode(),
        TREE.replace("\n", "\r").encode(),
        TREE.replace("\n", "  \n\n").encode(),
        b"# header\n" + TREE.encode("utf-8-sig"),
    ],
    ids=range(8),
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert parse_specs(saved, "specs.yaml") == parse(TREE)


@pytest.mark.parametrize("value", ["no", "007", "1.10", "1e3", "0x1F", "2024-01-02", "null", "1_0"])
def test_text_that_yaml_would_convert_stays_as_typed(value):
    for labels in (f"{{k{value}: {value}}}", f"[{{name: k{value}, value: {value}}}]"):
        [change] = parse(f"name: 0010\nlabels: {labels}")
        assert change.spec == JournalSpec("0010", labels={f"k{value}": value})


def test_anchors_merges_and_several_documents_are_read():
    first, second, third = parse("""
        - &base {name: a/one, replication: 2, labels: {team: x}}
        - {<<: *base, name: a/two}
        ---
        name: a/three
    """)
    assert second.spec == JournalSpec("a/two", labels={"team": "x"}, replication=2)
    assert (first.name, third.name) == ("a/one", "a/three")


def test_json_escapes_are_joined_into_characters():
    [change] = parse(r'{"name": "a/bc", "schema": {"\ud83d\udeb2": "INT"}}')
    assert change.spec.schema == {"🚲": "int"}


def test_an_empty_list_drops_an_inherited_label():
    [change] = parse("labels: {aa: x, bb: y}\nchildren: [{name: a/bc, labels: {aa: []}}]")
    assert change.spec.labels == {"bb": "y"}


MISTAKES = [
    ("name: a/bc\nreplicaton: 2", ":2: replicaton: unknown key. Did you mean 'replication'?"),
    ("name: a/bc\nfragment:\n  lenght: 1", ":3: fragment.lenght: unknown key. Did you mean"),
    ("name: a/bc\nreplication: 9", ":2: replication: 9 is not a whole number from 1 to 5"),
    ("name: a/bc\nreplication: many", ":2: replication: expected a whole number, not 'many'"),
    ("name: a/bc\nsync: maybe", ":2: sync: expected true or false"),
    ("name: a/bc\nflags: 3", ":2: flags: '3' is not one of O_RDWR"),
    ("name: a/bc\nrevision: -2", ":2: revision: use a listed revision"),
    ("name: a/bc\nfragment:\n  retention: 30", ":3: fragment.retention: '30' is not a duration"),
    ("name: a/bc\nfragment:\n  length: [1]", ":3: fragment.length: expected one value"),
    ("name: a/bc\nfragment: small", ":2: fragment: expected `key: value` lines"),
    ("fragment:\n  length: 1\nchildren:\n- name: a/bc", ":2: fragment.length: 1 is not"),
    ("children:\n- name: a/bc\n- name: a b c", ":3: children[1].name: journal name 'a b c'"),
    ("name: a/bc\nlabels:\n  ok: x\n  bad: x y", ":4: labels.bad: the value of label 'bad'"),
    ("name: a/bc\nlabels:\n  ok: x\n  name: y", ":4: labels.name: 'name' is reserved"),
    ("name: a/bc\nlabels:\n- value: x", ":3: labels[0]: a label needs a `name`"),
    ("name: a/bc\nschema:\n  a: int\n  b: strng", ":4: schema.b: "),
    ("name: a/bc\nsync: true\nsync: false", ":3: sync: this key is also on line 2"),
    ("- name: a/bc\n- name: a/bc", ":2: [1].name: 'a/bc' is also on line 1"),
    ("name: rides/", ":1: name: 'rides/' is a directory"),
    ("name: rides\nchildren: [{name: rides/a}]", "Write 'rides/'"),
    ("name: rides/\nchildren: [{name: part=0}]", "Write 'rides/part=0'"),
    ("name: a/\nrevision: 3\nchildren: [{name: a/bc}]", ":2: revision: only a journal has"),
    ("replication: 1", ":1: a spec needs a `name`"),
    ("name: a/bc\nlabels:\n\ttable: x", "Use spaces, not tabs"),
    ("name: a/bc\ncomment: to do: this", "quote text that holds ': '"),
    ('name: "a/bc\nsync: true', "that starts on line 1"),
    ("name: a/bc\ncomment: \x1b[31m", ":2: YAML cannot hold the character '\\x1b'"),
    ("&self {children: [*self]}", "nest too deeply"),
    ("&self {<<: *self}", "nest too deeply"),
    ("- " * 600, "not valid YAML"),
    ("%YAML 1.9\n---\nname: a/bc", "not valid YAML"),
    ('name: "\\UFFFFFFFF"', "not valid YAML"),
    ("name:\xa0a/bc\nsync: true", ":1: a no-break space"),
    ("name: a/bc\nlabels:\n\xa0\xa0table: x", "a no-break space"),
    ('name: "a/bc\\ud83d"', "half of an escaped character"),
    ("# nothing\n", "specs.yaml is empty"),
    ("name: a/bc\ncomment: blå".encode("latin-1"), ":2: this is not UTF-8 text"),
    ("name: a/bc".encode("utf-16-le"), ":1: this is not UTF-8 text"),
]


@pytest.mark.parametrize(("text", "expected"), MISTAKES, ids=[why for _, why in MISTAKES])
def test_a_mistake_is_named_with_its_place(text, expected):
    with pytest.raises(InvalidSpecError) as raised:
        parse_specs(text, "specs.yaml")
    assert str(raised.value).startswith("specs.yaml")
    assert expected in str(raised.value)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.integers(0, len(TREE)), st.integers(0, 30), st.text(":-[]{}&*!|>'\"%?,#\n\t a0", max_size=4)
)
def test_a_mangled_file_never_raises_anything_else(start, length, inserted):
    try:
        changes = parse(TREE[:start] + inserted + TREE[start + length :])
    except InvalidSpecError as error:
        changes = str(error)
    assert changes.startswith("specs.yaml") if isinstance(changes, str) else len(changes) <= 4


def test_a_listing_lifts_what_siblings_share():
    journals = [
        Journal(JournalSpec(f"rides/part={n}", labels={"table": "rides", "id": str(n)}), n)
        for n in (1, 2)
    ]
    assert format_specs(journals) == textwrap.dedent("""\
        name: rides/
        labels:
          table: rides
        fragment:
          length: 67108864
          compression_codec: GZIP
          refresh_interval: 5m0s
          flush_interval: 10m0s
        children:
          - name: rides/part=1
            labels:
              id: '1'
            revision: 1
          - name: rides/part=2
            labels:
              id: '2'
            revision: 2
    """)


_VALUES = st.sampled_from(["no", "007", "1.10", "null", "=", "-", "%a", "é"])
_COLUMNS = st.sampled_from(["a", "b", "<<", "null", "x: y", "#", "a\x1b[0m", "a\x85b", "a\u2028 b"])
_SPECS = st.builds(
    JournalSpec,
    name=st.lists(st.sampled_from(["null", "null-", "1.10"]), min_size=1, max_size=3).map("/".join),
    labels=st.dictionaries(
        st.sampled_from(["no", "10", "tag"]), st.just("") | _VALUES | st.tuples(_VALUES, _VALUES)
    ),
    replication=st.none() | st.integers(1, 2),
    fragment=st.builds(
        FragmentSpec,
        compression_codec=st.sampled_from([Codec.NONE, Codec.GZIP]),
        stores=st.sampled_from([(), ("file:///a/", "file:///b/")]),
        retention=st.sampled_from([0, 0.25, 90061.5]),
        path_postfix_template=st.sampled_from(["", '{{ .Spool.FirstAppendTime.Format "15" }}']),
    ),
    flags=st.sampled_from(Flags),
    max_append_rate=st.sampled_from([0, 2**53 + 1]),
    sync=st.booleans(),
    schema=st.none() | st.dictionaries(_COLUMNS, st.just("int"), min_size=1, max_size=2),
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(_SPECS, max_size=5, unique_by=lambda spec: spec.name))
def test_a_listing_reads_back_as_the_same_specs(specs):
    specs.sort(key=lambda spec: spec.name)
    text = format_specs([Journal(spec, 5) for spec in specs])
    assert text.replace("\n", "").isprintable()
    assert repr(parse_specs(text, "listing")) == repr([Change(one.name, one, 5) for one in specs])


def test_schemas_in_another_order_are_not_lifted_as_one():
    schemas = [{"a": "int", "b": "int"}, {"b": "int", "a": "int"}]
    journals = [Journal(JournalSpec(f"t/p={n}", schema=one), 1) for n, one in enumerate(schemas)]
    changes = parse_specs(format_specs(journals), "listing")
    assert [list(change.spec.schema) for change in changes] == [["a", "b"], ["b", "a"]]
