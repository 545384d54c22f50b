"""The only package that touches Spark's internals. Check it against each new release of Spark.

    release               which releases are supported, and the refusal of others
    driver, early_start   starting the JVM, and the processes that plan streams
    sessions, frames      what SparkSession and DataFrame do not offer
    catalyst, needs       parsed statements, and what a query uses of each table
    incremental           what Spark makes of a streaming query before it runs
    lineage               what the state of such a query means
    admission             limits on batches and `availableNow`, which 4.1 lacks for Python
    event_time, gates     which steps judge rows by a watermark, and judging them first
    rejections            which rows a query rejects, as a gate must know
    rewriting             making plans and expressions by hand
    gated_batch           what the gates found in a batch, and moving its watermark
    streaming             a running query, and its batch
    checkpoint            the layout of a checkpoint's folder
    errors                the text of Spark's failures

No object of the JVM leaves it.
"""
