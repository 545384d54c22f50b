import pytest

from newsreel.client.blocking import inner
from newsreel.model.errors import NewerFormatError
from newsreel.tables.pipeline_status import PROGRESS, read_progress


def test_progress_of_a_later_version_is_refused_by_name(client, make_table):
    [log] = make_table().journal_names
    client.append(log, b'{"version":2}\n', set_registers={PROGRESS: "0"})
    with pytest.raises(NewerFormatError, match=f"the progress in {log}"):
        inner(client).call(read_progress, log)
