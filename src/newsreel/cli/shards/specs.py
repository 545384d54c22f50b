"""`newsreel shards apply` and `edit`: specs as YAML files."""

import itertools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from newsreel.cli.common.editing import FilesOption, ForceOption, edit_specs, read_specs
from newsreel.cli.common.etcd_options import etcd_options
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    DryRunOption,
    note,
    note_dry_run,
    print_table,
)
from newsreel.cli.shards.access import (
    AppOption,
    IdsArgument,
    ShardAccess,
    ShardSelector,
    open_shards,
)
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.model.errors import InvalidInputError

if TYPE_CHECKING:
    from newsreel.consumer.coordination.catalog import ShardStatus
    from newsreel.consumer.spec import ShardChange
    from newsreel.consumer.spec_yaml import AppChange


@etcd_options
def apply(
    etcd_config: EtcdConfig | None,
    files: FilesOption = None,
    app: AppOption = None,
    dry_run: DryRunOption = False,
    force: ForceOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Create, update or delete shards from YAML specs.

    Applying twice is harmless:

    \b
      echo '{id: all, sources: [rides/part=000, rides/part=001]}' | newsreel shards apply
    """
    from newsreel.consumer.spec_yaml import parse_shards

    found = read_specs(files, parse_shards)
    with open_shards(broker, data, etcd_config, create=not dry_run) as access:
        changes = _by_application(access, found, app)
        if force:
            changes = {k: [replace(one, revision=None) for one in v] for k, v in changes.items()}
        _apply(access, changes, found, dry_run)
    note_dry_run(dry_run)


@etcd_options
def edit(
    etcd_config: EtcdConfig | None,
    ids: IdsArgument = None,
    app: AppOption = None,
    selector: ShardSelector = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Change specs in your editor ($VISUAL or $EDITOR).

    A shard that someone else changes meanwhile is not overwritten.
    """
    from newsreel.consumer.spec_yaml import parse_shards

    def apply_edits(found: list["AppChange"]) -> None:
        changes: dict[str, list[ShardChange]] = {}
        for name, edited in _by_application(access, found, app).items():
            for change in edited:
                old = listed.get((name, change.id))
                # An entry without a revision must not replace a shard that the editor never showed.
                if change.revision is None:
                    change = replace(change, revision=old.revision if old else 0)
                if old is None or change.spec != old.spec:
                    changes.setdefault(name, []).append(change)
        if changes:
            _apply(access, changes, found, dry_run=False)
        else:
            note("Nothing changed.")

    with open_shards(broker, data, etcd_config) as access:
        chosen = access.choose(ids, app, selector)
        listed = {(shard.application, shard.id): shard for shard in chosen}
        edit_specs("shard", as_yaml(chosen), parse_shards, apply_edits)


def as_yaml(shards: Sequence["ShardStatus"]) -> str:
    from newsreel.consumer.spec_yaml import format_shards

    documents = [
        format_shards(name, [(shard.spec, shard.revision) for shard in own])
        for name, own in itertools.groupby(shards, lambda shard: shard.application)
    ]
    return "---\n".join(documents) or "shards: []\n"


def _by_application(
    access: ShardAccess, found: Sequence["AppChange"], app: str | None
) -> dict[str, list["ShardChange"]]:
    from newsreel.consumer.coordination.catalog import list_applications

    usual = app
    if usual is None and any(name is None for name, _, _ in found):
        known = access.run(list_applications(access.keys))
        if len(known) != 1:
            some = f" There are {', '.join(known)}." if known else ""
            raise InvalidInputError(
                f"say whose shards these are, with --app NAME or a line `app: NAME`.{some}"
            )
        [usual] = known
    changes: dict[str, list[ShardChange]] = {}
    for name, change, _ in found:
        if app is not None and name not in (None, app):
            raise InvalidInputError(f"the file says `app: {name}`, and --app says {app}. Keep one.")
        changes.setdefault(name or usual or "", []).append(change)
    return changes


def _apply(
    access: ShardAccess,
    changes: dict[str, list["ShardChange"]],
    found: Sequence["AppChange"],
    dry_run: bool,
) -> None:
    from newsreel.consumer.coordination.catalog import application_record, apply_shards, list_shards

    def apply_all(dry_run: bool) -> list[tuple[str, str, str]]:
        return [
            (name, result.name, result.outcome)
            for name, own in changes.items()
            for result in access.run(
                apply_shards(access.keys, access.client, name, own, dry_run=dry_run)
            )
        ]

    if len(changes) > 1 and not dry_run:
        apply_all(dry_run=True)
    floored = {(one.change.id, journal) for one in found for journal in one.floored}
    behind = []
    for name, own in changes.items():
        before = {shard.id: shard for shard in access.run(list_shards(access.keys, name))}
        for change in own:
            if change.id in before and _looks_like_a_rewind(before[change.id], change, floored):
                behind.append((name, change.id))
    rows = [
        (name, id, outcome + ", not rewound" * ((name, id) in behind))
        for name, id, outcome in apply_all(dry_run)
    ]
    print_table(("APP", "ID", "OUTCOME"), rows)
    for name, id in behind[:1]:
        note(
            "A min_offset only moves a shard forward. To read input again, run "
            f"`newsreel shards rewind {id} --app {name} --to beginning`, or --to a time."
        )
    for name in changes:
        if access.run(application_record(access.keys, name)) is None:
            note(
                f"No application named {name} has run yet. Its shards wait for `newsreel consume`."
            )


def _looks_like_a_rewind(
    shard: "ShardStatus", change: "ShardChange", floored: Container[tuple[str, str]]
) -> bool:
    """Whether it gives a min_offset that the shard is past: a new one, or a 0 that is written."""
    floors = {source.journal: source.min_offset for source in shard.spec.sources}
    for source in change.spec.sources if change.spec else ():
        name, floor = source.journal, source.min_offset
        is_meant = floor != floors.get(name, 0) or (not floor and (shard.id, name) in floored)
        # How far it has read is known only a second later.
        if (
            is_meant
            and name in floors
            and floor < max(1, floors[name], shard.read_through.get(name, 0))
        ):
            return True
    return False
