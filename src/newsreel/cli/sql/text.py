"""What can be told from the text of SQL without Spark, such as where its statements end."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*)
      | (?P<opening>/\*)
      | \b[rR](?:'[^']*'|"[^"]*") | (?P<unclosed_raw>\b[rR]['"])
      | '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | `[^`]*` | (?P<unclosed>['"`])
      | \w+ | \s+ | .""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_NAME = re.compile(r"[A-Za-z_]\w*|`[^`]+`", re.ASCII)
# Spark reserves few words. Beside these, FROM may be a column's name or be followed by no table.
_BEFORE_OTHER_FROM = {"select", "distinct", "as", ",", ".", ":"}
_AFTER_OTHER_FROM = {
    *("values", "lateral", "stream", "table", "where", "group", "having", "qualify", "window"),
    *("order", "sort", "cluster", "distribute", "limit", "offset"),
    *("union", "except", "minus", "intersect"),
}


def split_statements(text: str) -> tuple[list[str], str]:
    """The statements that a `;` has ended, and the rest. Mere comments count as neither."""
    statements = []
    tokens: list[str] = []
    is_empty = True
    for token, kind in _tokens(text):
        if token == ";":
            statements += [] if is_empty else ["".join(tokens).strip()]
            tokens, is_empty = [], True
        else:
            tokens.append(token)
            is_empty = is_empty and (kind == "comment" or token.isspace())
    return statements, "" if is_empty else "".join(tokens).lstrip()


def on_one_line(text: str) -> str:
    """The same SQL, for a history that keeps lines. Only quoted text keeps its line breaks."""
    parts: list[str] = []
    for token, kind in _tokens(text):
        if kind == "comment" and token.startswith("--"):
            if parts and parts[-1].isspace():
                parts.pop()
            continue
        is_layout = kind == "comment" or token.isspace()
        parts.append(re.sub(r"\s*\n\s*", " ", token) if is_layout else token)
    return "".join(parts).strip()


def first_table(text: str) -> str | None:
    """The table that a plain SELECT is from. None unless that is beyond doubt."""
    outer, depth = [], 0
    for token, kind in _tokens(text):
        if kind is None and not token.isspace():
            outer += [] if depth else [token]
            depth += (token == "(") - (token == ")")
    words = [token.lower() for token in outer]
    if words[:1] != ["select"] or words.count("from") != 1:
        return None
    place = words.index("from")
    name, after = [*outer, ";", ";"][place + 1 : place + 3]
    if words[place - 1] in _BEFORE_OTHER_FROM or name.lower() in _AFTER_OTHER_FROM:
        return None
    is_whole = after in (";", ",") or (_NAME.fullmatch(after) and name[-1] + after[0] != "``")
    return name.strip("`") if is_whole and _NAME.fullmatch(name) else None


def _tokens(text: str) -> Iterator[tuple[str, str | None]]:
    place = 0
    while match := _TOKEN.match(text, place):
        kind, end = match.lastgroup, match.end()
        if kind == "opening":
            closed = _comment_end(text, place)
            kind, end = ("comment", closed) if closed else ("unclosed", len(text))
        elif kind and kind.startswith("unclosed"):
            end = len(text)
        yield text[place:end], kind
        place = end


def _comment_end(text: str, place: int) -> int | None:
    """Spark's comments nest."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, place):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return None
