"""Copies of a table's committed rows as Parquet, for engines that cannot read transactions."""

from newsreel import extras

extras.EXPORT.require()

from newsreel.lake.export.run import ExportReport, export

__all__ = ["ExportReport", "export"]
