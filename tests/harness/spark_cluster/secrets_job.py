"""Uses tables in every way, then saves all that Spark's UI shows and the secrets that it had."""

import contextlib
import json
import sys
import urllib.request
from pathlib import Path

from pyspark.sql import SparkSession

import newsreel.cli.run
import newsreel.spark
from newsreel.cli import main
from newsreel.spark.pipeline.state import webhdfs
from newsreel.spark.workers import grants

PAGES = ("environment", "jobs", "stages?details=true", "sql?length=1000", "allexecutors")
PIPELINE = 'tables:\n  sums: {sql: "SELECT id % 2 odd, sum(id) id FROM rides GROUP BY odd"}\n'


def use_tables(spark, folder):
    assert spark.sql("SELECT sum(id) FROM rides").first()[0] == 10
    spark.read.format("newsreel").load("rides").write.format("newsreel").mode("append").save("copy")
    stream = spark.readStream.format("newsreel").load("rides").writeStream.format("newsreel")
    stream = stream.option("checkpointLocation", str(folder / "checkpoint"))
    stream.trigger(availableNow=True).start("copy").awaitTermination()
    try:
        spark.table("broken").collect()
    except Exception as error:
        (folder / "error").write_text(str(error))


def run_pipeline(spark, folder):
    (folder / "pipeline.yaml").write_text(PIPELINE)
    newsreel.cli.run.spark_session = lambda *_: contextlib.nullcontext(spark)
    sys.argv = ["newsreel", "run", str(folder / "pipeline.yaml")]
    with contextlib.suppress(SystemExit):
        main()


def save_pages(context, folder):
    # Spark reports Hadoop's settings anew when a file is added.
    context.addFile(str(folder / "pipeline.yaml"))
    context._jsc.sc().listenerBus().waitUntilEmpty()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    api = f"{context.uiWebUrl}/api/v1/applications/{context.applicationId}"
    for page in PAGES:
        with direct.open(f"{api}/{page}") as answer:
            (folder / f"ui-{page.partition('?')[0]}").write_bytes(answer.read())


if __name__ == "__main__":
    master, folder, secrets = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    settings = {
        "spark.ui.enabled": "true",
        "spark.ui.port": "0",
        "spark.driver.host": "127.0.0.1",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": str(folder),
        "spark.eventLog.compress": "false",
        "spark.log.level": "DEBUG",
        "spark.sql.shuffle.partitions": "1",
    }
    spark = newsreel.spark.session(master=master, conf=settings)
    run_pipeline(SparkSession(spark.sparkContext, spark._jsparkSession), folder)
    use_tables(spark, folder)
    save_pages(spark.sparkContext, folder)
    tickets = [issuer.ticket.hex() for issuer in grants._issuers.values()]
    secrets.write_text(json.dumps([webhdfs.SECRET_HEADER.rpartition("-")[2], *tickets]))
