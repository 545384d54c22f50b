"""The journals that a token must cover for its holder to write a table or run an application."""

from newsreel.model.errors import InvalidInputError
from newsreel.model.selector import Term

_SHARED_FOLDERS = ("newsreel-export", "newsreel-ingest", "newsreel-spark", "recovery")


def table_terms(table: str) -> list[Term]:
    if table in _SHARED_FOLDERS:
        raise InvalidInputError(
            f"the folder {table}/ holds records of every table or application. "
            "If the token is to cover them all, use --prefix."
        )
    return [
        Term("name", f"{table}/", prefix=True),
        Term("name", f"newsreel-ingest/{table}"),
        Term("name", f"newsreel-spark/pipelines/{table}"),
        Term("name", f"newsreel-spark/sinks/{table}/", prefix=True),
    ]


def application_terms(application: str) -> list[Term]:
    return [Term("name", application_folder(application), prefix=True)]


def application_folder(application: str) -> str:
    """Where its recovery logs are. A token that covers all of it covers the application's keys."""
    return f"recovery/{application}/"
