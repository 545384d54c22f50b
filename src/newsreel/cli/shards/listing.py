"""`newsreel shards list`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from newsreel.cli.common.etcd_options import etcd_options
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    ListOutput,
    note,
    print_json,
    print_table,
)
from newsreel.cli.shards.access import (
    AppOption,
    IdsArgument,
    ShardSelector,
    open_shards,
)
from newsreel.cli.shards.specs import as_yaml
from newsreel.client.counts import lag_fields
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.model.units import format_time

if TYPE_CHECKING:
    from newsreel.consumer.coordination.catalog import ShardStatus
    from newsreel.consumer.coordination.records import Failure, Rewind


@etcd_options
def list_shards(
    etcd_config: EtcdConfig | None,
    ids: IdsArgument = None,
    app: AppOption = None,
    selector: ShardSelector = None,
    output: Annotated[
        ListOutput, typer.Option("--output", "-o", help="jsonl has one shard a line.")
    ] = ListOutput.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """List shards with their state and lag, and say why any has failed."""
    from newsreel.consumer.coordination.catalog import add_lag

    with open_shards(broker, data, etcd_config) as access:
        found = access.choose(ids, app, selector, allow_none=True)
        if output is not ListOutput.YAML:
            access.run(add_lag(access.client, found))
    if output is ListOutput.YAML:
        print(as_yaml(found), end="")
    elif output is ListOutput.JSON:
        for shard in found:
            print_json(_as_json(shard))
    else:
        headers = ("APP", "ID", "STATE", "LAG", "PRIMARY", "STANDBYS", "ERROR")
        print_table(headers, map(_row, found), right=(3,))
        for shard in found:
            if shard.rewind:
                waits = "waits to be rewound: --to {to} --state {state}"
                note(f"{shard.application} {shard.id} {waits.format(**_rewind_json(shard.rewind))}")


def _as_json(shard: "ShardStatus") -> dict[str, Any]:
    replicas = [
        {
            "id": one.member.id,
            "zone": one.member.zone,
            "url": one.member.url,
            "role": one.role or "recovering",
            "error": one.failure and str(one.failure),
        }
        for one in shard.replicas
    ]
    return {
        "app": shard.application,
        "id": shard.id,
        "state": shard.state,
        "error": shard.failure and str(shard.failure),
        "failure": shard.failure and _failure_json(shard.failure),
        "rewind": shard.rewind and _rewind_json(shard.rewind),
        **lag_fields(shard.lag),
        "read_through": shard.read_through,
        "primary": shard.replicas[0].member.id if shard.has_primary else None,
        "replicas": replicas,
        "spec": shard.spec,
        "revision": shard.revision,
    }


def _failure_json(failure: "Failure") -> dict[str, Any]:
    return {
        "error": failure.error,
        "time": format_time(failure.time) if failure.time else None,
        "journal": failure.journal or None,
        "offset": failure.offset if failure.journal else None,
        "number": failure.number,
    }


def _rewind_json(rewind: "Rewind") -> dict[str, str]:
    to = format_time(rewind.time / 1e6) if rewind.time else "beginning"
    return {"to": to, "state": "reset" if rewind.reset else "keep"}


def _row(shard: "ShardStatus") -> tuple[Any, ...]:
    primary = shard.replicas[0].member.id if shard.has_primary else "-"
    standbys = [
        one.member.id + ("" if one.role == "standby" else f"({one.role or 'recovering'})")
        for one in shard.replicas[shard.has_primary :]
    ]
    lag = "?" if shard.lag is None else str(shard.lag)
    others = ",".join(standbys) or "-"
    error = str(shard.failure or "-")
    if shard.failure and shard.failure.time:
        error = f"since {format_time(shard.failure.time)}: {error}"
    return shard.application, shard.id, shard.state, lag, primary, others, error
