"""The journals on which exactly-once rests: the ledgers of ingest and the commit logs of Spark."""

_LEDGERS = "newsreel-ingest/"
_FOLDERS = (_LEDGERS, "newsreel-spark/")
# These hold only registers, which say who writes each export.
EXPORT_CLAIMS = "newsreel-export"


def ledger_of(table: str) -> str:
    return _LEDGERS + table


def is_our_folder(name: str) -> bool:
    return name == EXPORT_CLAIMS or f"{name}/" in _FOLDERS


def why_kept(journal: str) -> str | None:
    """Why the journal's files are never pruned, if that is so."""
    if journal.startswith(_FOLDERS):
        return f"{journal} is kept: it records which rows were written already."
    return None
