"""A file is ingested once, so other `options` do not reach the rows that a table has."""

from msgspec.structs import asdict

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import table_named
from newsreel.ingest.options import IngestOptions
from newsreel.model.errors import InvalidInputError
from newsreel.spark.pipeline.definition.tables import FilesTable
from newsreel.spark.pipeline.planning.plan import digest
from newsreel.spark.sink.commit_log import CommitLog
from newsreel.tables.deletion import how_to_erase
from newsreel.tables.pipeline_status import PIPELINES

# Registers of the table's commit log: a digest of the options, and the id of the table they filled.
_OPTIONS = "options"
_TABLE = "options-of"
# These say which rows to take and how to store them, and not what a value is.
_HARMLESS = ("framing", "dead_letters", "last_line", "repeats", "allow_changed", "max_size")


def check_options(client: BlockingJournalClient, table: FilesTable) -> None:
    recorded, now = _log(client, table).registers(), _registers(client, table)
    if now and recorded.get(_TABLE) == now[_TABLE] and recorded[_OPTIONS] != now[_OPTIONS]:
        raise InvalidInputError(
            f"the options of {table.name!r} changed since its files were read. Run with `--keep "
            f"{table.name}` to keep its rows and use them on new rows only, or begin the table "
            f"again. {how_to_erase(table.name)}"
        )


def record_options(client: BlockingJournalClient, table: FilesTable) -> None:
    log, now = _log(client, table), _registers(client, table)
    if not now.items() <= log.registers().items():
        log.set_registers(now)


def _log(client: BlockingJournalClient, table: FilesTable) -> CommitLog:
    return CommitLog(client, f"{PIPELINES}/{table.name}")


def _registers(client: BlockingJournalClient, table: FilesTable) -> dict[str, str]:
    """Empty if there is no such table yet."""
    found = table_named(client, table.name)
    if found is None or found.record is None:
        return {}
    defaults = asdict(IngestOptions())
    given = [
        (name, sorted(value.items()) if isinstance(value, dict) else value)
        for name, value in sorted(asdict(table.options).items())
        if value != defaults[name] and name not in _HARMLESS
    ]
    return {_OPTIONS: digest(given), _TABLE: digest(found.record.id)}
