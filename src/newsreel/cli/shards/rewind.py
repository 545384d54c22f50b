"""`newsreel shards rewind`."""

import enum
import time
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.etcd_options import etcd_options
from newsreel.cli.common.options import UsageError, usage_errors
from newsreel.cli.common.output import BrokerOption, DataOption, YesOption, ask, note, print_table
from newsreel.cli.shards.access import AppOption, IdsArgument, ShardSelector, open_shards
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.model.errors import UnavailableError
from newsreel.model.units import format_time, unix_micros

if TYPE_CHECKING:
    from newsreel.consumer.coordination.catalog import ShardStatus
    from newsreel.consumer.coordination.rewinds import Plan

_WAIT_SECONDS = 60.0


class State(enum.StrEnum):
    KEEP = "keep"
    RESET = "reset"


_OF_STATE = {
    State.KEEP: "State and timers are kept, so what is read again takes effect on them a second "
    "time. To start from empty state instead, add --state reset.",
    State.RESET: "State and timers are discarded for good, and made anew from only what is read "
    "from there on.",
}
_OF_OUTPUT = "Output that was published stays, and what is read again publishes its output again."


@etcd_options
def rewind(
    etcd_config: EtcdConfig | None,
    to: Annotated[
        str,
        typer.Option(
            "--to", metavar="TIME", help="A time, an age such as 36h, or the word beginning."
        ),
    ],
    ids: IdsArgument = None,
    app: AppOption = None,
    selector: ShardSelector = None,
    state: Annotated[
        State, typer.Option("--state", help="Go on with the state and timers, or with none.")
    ] = State.KEEP,
    yes: YesOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Have shards read their sources again from a time.

    It says what becomes of their state and output, and asks first. A shard that is not running is
    rewound when it starts.
    """
    from newsreel.consumer.coordination import rewinds

    if not (ids or app or (selector or "").strip()):
        raise UsageError("name the shards, or choose some with --app or -l SELECTOR.")
    with usage_errors():
        micros = None if to == "beginning" else unix_micros("--to", to)
    if micros and micros > time.time() * 1e6:
        raise UsageError(f"{format_time(micros / 1e6)} is in the future. Times are UTC by default.")
    where = format_time(micros / 1e6) if micros else "the beginning"
    with open_shards(broker, data, etcd_config) as access:
        chosen = access.choose(ids, app, selector)
        if state is State.RESET:
            for application in {shard.application for shard in chosen}:
                access.run(rewinds.check_can_reset(access.keys, application))
        for shard in chosen:
            note(_described(shard, access.run(rewinds.plan_rewind(access.client, shard, micros))))
        note(f"{_OF_STATE[state]}\n{_OF_OUTPUT}")
        if not yes:
            ask(f"Rewind to {where}?", f"nothing was changed. Add --yes to rewind to {where}.")
        access.run(rewinds.rewind_shards(access.keys, chosen, micros, state is State.RESET))
        found = access.run(rewinds.await_rewinds(access.keys, chosen, _WAIT_SECONDS))
    print_table(("APP", "ID", "OUTCOME"), [(s.application, s.id, _outcome(s)) for s in found])
    if any(shard.rewind and shard.replicas for shard in found):
        raise UnavailableError(
            "not every shard is rewound yet. Each will be once it can start, so do not repeat "
            "this command. See `newsreel shards list`."
        )


def _described(shard: "ShardStatus", plan: "Plan") -> str:
    parts = [f"reads {plan.again:,} of its records again", *plan.limits]
    if plan.skip:
        parts.append(f"it SKIPS {plan.skip:,} that it has not read yet")
    if shard.rewind:
        parts.append("this replaces a rewind that still waits")
    return f"{shard.application} {shard.id} {'; '.join(parts)}."


def _outcome(shard: "ShardStatus") -> str:
    if shard.rewind is None:
        return "rewound"
    return f"waits: {shard.failure}" if shard.failure else "rewinds when it starts"
