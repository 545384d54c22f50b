"""`newsreel consume`: run an application."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.options import as_path, as_seconds, given, usage_errors
from newsreel.cli.common.output import BrokerOption, DataOption, find_broker, say
from newsreel.cli.common.security import TokenFileOption
from newsreel.cli.common.servers import HostOption, ZoneOption, server_options
from newsreel.cluster.keyspace.etcd.config import EtcdConfig

if TYPE_CHECKING:
    from newsreel.gateway.port.security import Security


# The variables of --listen, --id and the like name the command, so that a broker's do not apply.
@server_options
def consume(
    security: "Security",
    etcd_config: EtcdConfig | None,
    application: Annotated[
        str, typer.Argument(metavar="MODULE:APP", help="The class to run, as in totals:Totals.")
    ],
    broker: BrokerOption = None,
    data: DataOption = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            parser=as_path,
            help="Where shards keep their local copies; DATA/consumers by default.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where to answer queries; by default 127.0.0.1:8090, or the next free port.",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where others reach this process, if not --listen."),
    ] = None,
    zone: ZoneOption = "local",
    host: HostOption = None,
    member_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="This process's name in listings.")
    ] = None,
    lease: Annotated[
        float | None,
        typer.Option(
            metavar="DURATION",
            parser=as_seconds,
            help="How long a silent process keeps its shards; 3s by default.",
        ),
    ] = None,
    drain_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="DURATION", parser=as_seconds, help="How long a stop may take; 20s by default."
        ),
    ] = None,
    token_file: TokenFileOption = None,
) -> None:
    """Run an application until SIGTERM or Ctrl-C.

    It then hands its shards over. More processes with the same command share the shards. Without
    --etcd, it keeps their records through the brokers.
    """
    from newsreel.client.folder import data_folder
    from newsreel.consumer.definition import define, load_application
    from newsreel.server.config import ConsumerConfig
    from newsreel.server.consumer import run_consumer_process

    finding = find_broker(broker, data)
    with usage_errors():
        config = ConsumerConfig(
            broker="",
            folder=(folder or data_folder(data) / "consumers").expanduser().absolute(),
            etcd=etcd_config,
            listen=listen,
            advertise=advertise,
            zone=zone,
            host=host,
            id=member_id,
            security=dataclasses.replace(security, token_file=token_file),
            **given(lease_seconds=lease, drain_seconds=drain_timeout),
        )
    definition = define(load_application(application))

    def on_ready(url: str) -> None:
        say(f"Running {definition.name}, with queries at {url}", url=url)

    with finding as url:
        run_consumer_process(definition, dataclasses.replace(config, broker=url), on_ready)
