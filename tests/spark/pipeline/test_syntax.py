import ast

import pytest

from newsreel.spark.pipeline.definition.syntax import describe

X = "Name(id='x')"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import x", "Import(names=[alias(name='x')])"),
        (
            "def f(): x",
            f"FunctionDef(args=arguments(),body=[Expr(value={X})],name='f')",
        ),
        (
            "return lambda: (x, 0)",
            f"Return(value=Lambda(args=arguments(),body=Tuple(elts=[{X},<0>])))",
        ),
        # Whether `repr` escapes a character depends on Python's version of Unicode.
        ("u'\U0001fae8'", r"Expr(value=<'\U0001fae8'>)"),
        (
            """f"{x['k']}" "" 'a' "b" """,
            f"Expr(value=f[FormattedValue(conversion=-1,value=Subscript(slice=<'k'>,value={X})),'ab'])",
        ),
        (
            "f'a{x=:{x}}'",
            "Expr(value=f['ax=',FormattedValue(conversion=-1,"
            f"format_spec=f[FormattedValue(conversion=-1,value={X})],value={X})])",
        ),
    ],
)
def test_every_python_describes_code_in_the_same_words(code, words):
    assert describe(ast.parse(code).body[0]) == words


def test_code_that_differs_only_in_empty_things_is_told_apart():
    values = ["0", "0.0", "False", "None", "''", "b''", "[]", "()", "{}", "{**x}", "{None: x}"]
    codes = [*values, *(f"match x:\n case {value}: pass" for value in ("None", "False", "0", "_"))]
    assert len({describe(ast.parse(code)) for code in codes}) == len(codes)
