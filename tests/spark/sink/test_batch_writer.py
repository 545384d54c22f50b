import pytest
from pyspark import TaskContext

from newsreel.spark import BatchWriter
from tests.spark.support import Stream, ids, lines, make_table
from tests.spark.test_format import run_to_the_end


@pytest.mark.long
def test_updates_are_written_once_through_task_retries_and_a_replay(spark, client, name, tmp_path):
    def fail_first_attempt(batches):
        yield from batches
        if TaskContext.get().attemptNumber() == 0:
            raise RuntimeError("the first attempt fails")

    [journal] = make_table(client, name)
    writer = BatchWriter(client.url, table=f"{name}_out")
    total = spark.readStream.format("newsreel").load(name).selectExpr("sum(id) AS id")
    stream = total.writeStream.outputMode("update").foreachBatch(
        lambda frame, batch: writer(frame.mapInArrow(fail_first_attempt, "id long"), batch)
    )
    for values in ([1, 2], [10]):
        client.append(journal, lines(values))
        run_to_the_end(stream, tmp_path)
        # This is what a driver leaves if it dies between the sink's commit and its own.
        for file in (tmp_path / "commits").iterdir():
            file.unlink()
    assert ids(Stream(client, f"{name}_out").drain()) == [3, 13]
    assert writer.rows == 2
