"""`newsreel shards rewind`."""

import enum
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.etcd_options import etcd_options
from newsreel.cli.common.options import UsageError, usage_errors
from newsreel.cli.common.output import BrokerOption, DataOption, YesOption, ask, note, print_table
from newsreel.cli.shards.access import (
    AppOption,
    IdsArgument,
    ShardAccess,
    ShardSelector,
    open_shards,
)
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.model.errors import ConflictError, UnavailableError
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
    "time.",
    State.RESET: "State and timers are discarded for good, and made anew from only what is read "
    "from there on.",
}
_OF_OUTPUT = "Output that was published stays, and what is read again publishes its output again."


@etcd_options
def rewind(
    etcd_config: EtcdConfig | None,
    ids: IdsArgument = None,
    to: Annotated[
        str | None,
        typer.Option(
            "--to", metavar="TIME", help="A time, an age such as 36h, or the word beginning."
        ),
    ] = None,
    app: AppOption = None,
    selector: ShardSelector = None,
    state: Annotated[
        State | None,
        typer.Option(
            "--state", help="Go on with the state and timers, or with none. Asked if left out."
        ),
    ] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Take back a rewind that still waits.")
    ] = False,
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
    if cancel:
        if to is not None or state is not None:
            raise UsageError("--cancel takes neither --to nor --state. Leave them out.")
        with open_shards(broker, data, etcd_config) as access:
            _cancel(access, access.choose(ids, app, selector))
        return
    if to is None:
        raise UsageError("say where to: add --to TIME or --to beginning.")
    with usage_errors():
        micros = None if to == "beginning" else unix_micros("--to", to)
    if micros and micros > time.time() * 1e6:
        raise UsageError(f"{format_time(micros / 1e6)} is in the future. Times are UTC by default.")
    where = format_time(micros / 1e6) if micros else "the beginning"
    with open_shards(broker, data, etcd_config) as access:
        chosen = access.choose(ids, app, selector)
        for shard in chosen:
            note(_described(shard, access.run(rewinds.plan_rewind(access.client, shard, micros))))
        state = state or _choose_state(can_ask=not yes and sys.stdin.isatty())
        if state is State.RESET:
            for shard in chosen:
                log = access.log(shard)
                access.run(rewinds.check_can_reset(access.keys, shard.application, log))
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


def _cancel(access: ShardAccess, chosen: list["ShardStatus"]) -> None:
    from newsreel.consumer.coordination.rewinds import cancel_rewind

    rows, too_late = [], "too late"
    for shard in chosen:
        outcome = "no rewind waits"
        if shard.rewind:
            outcome = "cancelled" if access.run(cancel_rewind(access.keys, shard)) else too_late
        rows.append((shard.application, shard.id, outcome))
    print_table(("APP", "ID", "OUTCOME"), rows)
    if any(outcome == too_late for _, _, outcome in rows):
        raise ConflictError("a primary is making its rewind. If that fails, cancel it again.")


def _choose_state(can_ask: bool) -> State:
    """There is no default, since one way may count records twice and the other may lose them."""
    note("\n".join(f"--state {state}: {effect}" for state, effect in _OF_STATE.items()))
    if not can_ask:
        raise UsageError("nothing was changed. Add --state keep or --state reset.")
    while (answer := typer.prompt("State (keep or reset)", err=True)) not in _OF_STATE:
        pass
    return State(answer)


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
