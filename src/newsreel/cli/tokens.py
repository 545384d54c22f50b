"""`newsreel tokens`: make tokens, and see what one allows."""

import datetime
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from newsreel.cli.common.options import UsageError, as_path, checked_by, usage_errors
from newsreel.cli.common.output import Output, OutputOption, print_json, print_table
from newsreel.cli.common.security import KeysFileOption
from newsreel.cli.keys import write_secret
from newsreel.model.errors import InvalidInputError
from newsreel.model.names import check_clean_path, check_text
from newsreel.model.selector import Selector, Term, parse_selector
from newsreel.model.units import parse_duration
from newsreel.wire.auth.scopes import application_terms, table_terms
from newsreel.wire.auth.tokens import Capability, Claims, Keys, unverified_claims

tokens = typer.Typer(help="Make tokens, and see what one allows.")

_LONGEST_SECONDS = 10 * 365 * 86400


def _option(name: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **more)


@tokens.command()
def create(
    can: Annotated[
        str, _option("--can", "A,B", "Capabilities: list, read, append, apply; or all.")
    ] = "list,read",
    table: Annotated[
        list[str] | None,
        _option("--table", "NAME", "Cover a table, and the records of its writers."),
    ] = None,
    app: Annotated[
        list[str] | None, _option("--app", "NAME", "Cover an application's shards and state.")
    ] = None,
    prefix: Annotated[
        list[str] | None, _option("--prefix", "FOLDER", "Cover the journals in a folder.")
    ] = None,
    selector: Annotated[
        str | None,
        typer.Option("--selector", "-l", metavar="SELECTOR", help="Cover what matches, instead."),
    ] = None,
    reads: Annotated[
        list[str] | None, _option("--reads", "TABLE", "Also let it list and read a table.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--everything", help="Cover the whole cluster.")
    ] = False,
    ttl: Annotated[str, _option("--ttl", "DURATION", "How long it is good for.")] = "24h",
    subject: Annotated[str, _option("--subject", "TEXT", "Whom it is for, as a reminder.")] = "",
    out: Annotated[
        Path | None,
        _option("--out", "FILE", "Write it to a private file, in one step.", parser=as_path),
    ] = None,
    auth_keys_file: KeysFileOption = None,
) -> None:
    """Print a token, signed with the first of the keys.

    \b
    newsreel tokens create --table rides
    newsreel tokens create --can all --table late --reads flights --out late.token
    """
    from newsreel.tables.names import check_table_name

    with usage_errors():
        seconds = parse_duration(ttl)
        if not 1 <= seconds <= _LONGEST_SECONDS:
            raise UsageError("--ttl is from 1s to ten years, written like 90m or 720h.")
        for name in (*(table or ()), *(reads or ())):
            check_table_name(name)
        covered = _covered(table or [], app or [], prefix or [], selector, everything)
        folders = tuple(f"{name}/" for name in reads or ())
        claims = Claims(Capability.parse(can), covered, time.time() + seconds, subject, folders)
    signing = _keys(auth_keys_file)
    if signing is None:
        raise UsageError(
            "a token needs a key. Give the brokers' with --auth-keys-file or NEWSREEL_AUTH_KEYS."
        )
    if out is None:
        print(signing.sign(claims))
    else:
        write_secret(out, f"{signing.sign(claims)}\n")


@tokens.command()
def show(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE",
            callback=checked_by(as_path),
            help="Or - for standard input; by default, your token.",
        ),
    ] = None,
    output: OutputOption = Output.TABLE,
    auth_keys_file: KeysFileOption = None,
) -> None:
    """Say what a token allows. Given keys, it also fails unless the token is good."""
    from newsreel.wire.auth.credentials import Credentials

    given = Credentials(token=sys.stdin.read()) if file == "-" else Credentials(token_file=file)
    token = (given if file else Credentials.from_environment()).bearer()
    claims = unverified_claims(token)
    if claims is None:
        raise InvalidInputError("there is no token of newsreel's or Gazette's. Name its file.")
    until = f"{datetime.datetime.fromtimestamp(claims.expires, datetime.UTC):%FT%TZ}"
    if output is Output.JSON:
        print_json(
            {
                "can": claims.capabilities.names,
                "selector": str(claims.selector),
                "reads": claims.reads,
                "expires": until,
                "subject": claims.subject,
            }
        )
    else:
        rows = {
            "can": ",".join(claims.capabilities.names) or "nothing",
            "covers": str(claims.selector) or "everything",
            "also reads": " ".join(claims.reads),
            "expires" if claims.seconds_left else "expired": until,
            "subject": claims.subject,
        }
        print_table(("CLAIM", "VALUE"), (row for row in rows.items() if row[1]))
    if (verifying := _keys(auth_keys_file)) is not None:
        verifying.verify(token)


def _covered(
    tables: list[str], apps: list[str], folders: list[str], selector: str | None, all_: bool
) -> Selector:
    for name in apps:
        check_text("application name", name, "-_", 1, 64)
    for folder in folders:
        check_clean_path("--prefix", folder.removesuffix("/"))
    terms = [
        *(term for name in tables for term in table_terms(name)),
        *(term for name in apps for term in application_terms(name)),
        *(Term("name", folder.removesuffix("/") + "/", prefix=True) for folder in folders),
    ]
    # An unset shell variable must not make a token for everything.
    if [bool(terms), bool((selector or "").strip()), all_].count(True) != 1:
        raise UsageError(
            "say what the token covers, in one of three ways: with any of --table, --app "
            "and --prefix; with -l SELECTOR; or with --everything."
        )
    return Selector(tuple(terms)) if terms else parse_selector(selector or "")


def _keys(file: Path | None) -> Keys | None:
    text = os.environ.get("NEWSREEL_AUTH_KEYS")
    return Keys.watch(text, file).get() if file or text else None
