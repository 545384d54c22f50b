"""`newsreel serve`: run a broker."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.options import (
    as_bytes,
    as_path,
    as_seconds,
    given,
    shared_option,
    usage_errors,
)
from newsreel.cli.common.output import say
from newsreel.cli.common.servers import HostOption, ZoneOption, server_options
from newsreel.cluster.keyspace.etcd.config import EtcdConfig

if TYPE_CHECKING:
    from newsreel.gateway.port.security import Security


def _workers(text: str) -> int:
    from newsreel.programs.machine import usable_cores
    from newsreel.server.config import MAX_WORKERS

    if text == "auto":
        return min(usable_cores(), MAX_WORKERS)
    if not (text.isdecimal() and 1 <= int(text) <= MAX_WORKERS):
        raise typer.BadParameter(
            f"{text!r} is neither `auto` nor a number from 1 to {MAX_WORKERS}."
        )
    return int(text)


@server_options
def serve(
    security: "Security",
    etcd_config: EtcdConfig | None,
    listen: Annotated[
        str, shared_option("listen", "HOST:PORT", "Where to serve. Port 0 takes a free one.")
    ] = "127.0.0.1:8080",
    data: Annotated[
        Path | None,
        shared_option(
            "data", "DIR", "This broker's own folder; ./.newsreel by default.", parser=as_path
        ),
    ] = None,
    store: Annotated[
        str | None,
        shared_option(
            "store", "URL", "The store of journals that name none; DIR/store/ by default."
        ),
    ] = None,
    workers: Annotated[
        int | None,
        shared_option(
            "workers",
            "N",
            "Brokers to run here, on ports from --listen up. `auto` is one for each core.",
            parser=_workers,
        ),
    ] = None,
    zone: ZoneOption = "local",
    host: HostOption = None,
    broker_id: Annotated[
        str | None, shared_option("id", "ID", "This broker's name in its cluster.")
    ] = None,
    advertise: Annotated[
        str | None,
        shared_option("advertise", "URL", "Where others reach this broker, if not --listen."),
    ] = None,
    lease: Annotated[
        float | None,
        shared_option(
            "lease",
            "DURATION",
            "How long a silent broker keeps its place; 3s by default.",
            parser=as_seconds,
        ),
    ] = None,
    drain_timeout: Annotated[
        float | None,
        shared_option(
            "drain-timeout",
            "DURATION",
            "How long a stop may take; 20s by default.",
            parser=as_seconds,
        ),
    ] = None,
    max_unstored: Annotated[
        int | None,
        shared_option(
            "max-unstored", "SIZE", "Bytes a journal may owe its store.", parser=as_bytes
        ),
    ] = None,
    max_append: Annotated[
        int | None,
        shared_option("max-append", "SIZE", "The largest append to take.", parser=as_bytes),
    ] = None,
    max_staged: Annotated[
        int | None,
        shared_option("max-staged", "SIZE", "Disk for all unfinished appends.", parser=as_bytes),
    ] = None,
    max_connections: Annotated[
        int | None, shared_option("max-connections", "N", "Connections to hold at once.", min=1)
    ] = None,
    allow_store: Annotated[
        list[str] | None,
        shared_option(
            "allow-store", "URL,URL", "Stores in which specs may name a place, or `any`."
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        shared_option(
            "allow-origin", "URL,URL", "Origins whose web pages may use tables, or `any`."
        ),
    ] = None,
    file_root: Annotated[
        Path | None,
        shared_option(
            "file-root", "DIR", "The folder that specs' file:// URLs are under.", parser=as_path
        ),
    ] = None,
) -> None:
    """Run a broker until SIGTERM or Ctrl-C.

    It then hands its journals over, stores what it holds and exits. Without --etcd it is a cluster
    by itself.
    """
    import asyncio

    from newsreel.client.folder import data_folder
    from newsreel.server.broker import run_broker_process
    from newsreel.server.config import BrokerConfig

    origins = tuple(" ".join(allow_origin or ()).replace(",", " ").split())
    with usage_errors():
        config = BrokerConfig(
            listen=listen,
            data=data_folder(data),
            etcd=etcd_config,
            zone=zone,
            id=broker_id,
            host=host,
            store=store,
            advertise=advertise,
            security=dataclasses.replace(security, allow_origins=origins),
            allow_stores=tuple(allow_store or ()),
            file_root=file_root and Path(os.path.abspath(file_root.expanduser())),
            **given(max_append=max_append, max_staged=max_staged, max_connections=max_connections),
            **given(lease_seconds=lease, drain_seconds=drain_timeout, max_unstored=max_unstored),
            **given(workers=workers),
        )

    def on_ready(url: str) -> None:
        say(f"Serving {config.data} at {url}", url=url)

    run_broker_process(config, asyncio.Event(), on_ready)
