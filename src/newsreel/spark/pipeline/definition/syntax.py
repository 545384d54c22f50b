"""Describes Python code in the same words on every version of Python.

`ast.unparse` and `ast.dump` do not, and an upgrade must not make a step look changed.
"""

import ast
import itertools
from collections.abc import Iterator

# These follow from a node's place, or say only how it was spelled.
_IGNORED_FIELDS = ("ctx", "kind", "type_comment")


def describe(node: object) -> str:
    match node:
        case ast.Constant(value=value) | ast.MatchSingleton(value=value):
            return f"<{value!a}>"
        case ast.JoinedStr(values=parts):
            return f"f[{','.join(_f_string(parts))}]"
        case ast.AST():
            # A field that a later Python adds is empty in code that an earlier one could read.
            fields = (
                f"{name}={describe(value)}"
                for name, value in sorted(ast.iter_fields(node))
                if value and name not in _IGNORED_FIELDS
            )
            return f"{type(node).__name__}({','.join(fields)})"
        case list():
            return f"[{','.join(map(describe, node))}]"
        case _:
            return ascii(node)


def _f_string(parts: list[ast.expr]) -> Iterator[str]:
    """Parsers differ in where they cut the text between fields, and in keeping empty text."""
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, ast.Constant)):
        if not is_text:
            yield from map(describe, run)
        elif text := "".join(ast.literal_eval(part) for part in run):
            yield ascii(text)
