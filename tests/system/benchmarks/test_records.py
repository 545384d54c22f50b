"""The benchmark of counting and seeking runs, on very little."""

import pytest

from benchmarks import records


@pytest.mark.long
async def test_it_prints_a_row_for_each_measure(capsys):
    await records.main(megabytes=1, most_files=1100, large_rows=10_000)
    rows = [line for line in capsys.readouterr().out.splitlines() if "record" in line]
    assert len(rows) == 6
