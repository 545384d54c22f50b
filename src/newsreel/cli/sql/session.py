"""The Spark session of a command, and the flags that shape it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def _checked_settings(texts: list[str] | None) -> list[str] | None:
    for text in texts or ():
        if not (text.startswith("spark.") and "=" in text):
            raise typer.BadParameter(f"{text!r} is not a setting such as spark.driver.memory=4g.")
    return texts


MasterOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The Spark cluster to run on; this machine by default."),
]
ConfOption = Annotated[
    list[str] | None,
    typer.Option(
        "--conf",
        metavar="KEY=VALUE",
        callback=_checked_settings,
        help="A Spark setting. May be repeated.",
    ),
]


@contextlib.contextmanager
def spark_session(
    broker: str, master: str | None = None, conf: list[str] | None = None
) -> Iterator["SparkSession"]:
    from newsreel.programs.tools import cache_folder, java_home
    from newsreel.spark import register
    from newsreel.spark.jvm.driver import start_spark
    from newsreel.spark.jvm.release import javas

    settings = dict(text.split("=", 1) for text in conf or ())
    logs = cache_folder() / "logs"
    with start_spark(logs, java_home=java_home(javas()), master=master, conf=settings) as spark:
        register(spark, broker)
        yield spark
