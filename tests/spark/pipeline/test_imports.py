"""Which changes to the user's files are changes to a Python function."""

import pytest

from newsreel.spark.pipeline.definition.transforms import Function

FILES = {
    "steps.py": (
        "import json, rates\n"
        "from helpers import scale\n"
        "from starred import *\n"
        "LIMITS = {}\n"
        "LIMITS['most'] = 10\n"
        "LIMITS.update(least=11)\n"
        "def step(rows):\n"
        "    from package import inner\n"
        "    return scale(rows, rates.RATE, LIMITS, inner.DEPTH, STAR, json)\n"
        "def other(rows): return 12\n"
        "if __name__ == '__main__': print(step(13))\n"
    ),
    "rates.py": "RATE = 14  # Since 15.\n",
    "helpers.py": "import steps_too\ndef scale(*_): return steps_too.X + 16\ndef unused(): 17\n",
    "steps_too.py": "import helpers\nX = 18\n",
    "starred.py": "STAR = 19\n",
    "package/__init__.py": "",
    "package/inner.py": "from .deeper import DEPTH\n",
    "package/deeper.py": "DEPTH = 20\nOTHER = 21\n",
    "apart.py": "RATE = 22\n",
}


@pytest.mark.parametrize("number", range(10, 23))
def test_all_that_a_function_may_use_counts_and_little_else(tmp_path, number):
    def surroundings(folder, old):
        (folder / "package").mkdir(parents=True)
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, "99"))
        return Function.find("steps.py:step", folder).surroundings()

    is_same = surroundings(tmp_path / "a", "nothing") == surroundings(tmp_path / "b", str(number))
    # All of a module counts once it is imported whole, as `helpers` is by `steps_too`.
    assert is_same == (number in (12, 13, 15, 21, 22))
