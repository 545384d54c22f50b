"""What a pipeline remembers of each table that it computes, and starting one afresh.

A build is one set of journals with one checkpoint. A journal's offsets are never reused, so each
rebuild has new journals. The record is in the registers of the table's commit log, where it
cannot be lost apart from the rows.
"""

import contextlib
import fcntl
import itertools
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec.structs import asdict, replace
from pyspark.sql import SparkSession

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.model.errors import ConflictError, InvalidInputError
from newsreel.model.formats import PIPELINE_CHECKPOINT
from newsreel.model.labels import CONTENT_TYPE, TABLE
from newsreel.model.names import RESERVED_FOLDER
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table import TABLE_LABELS, UUID_KEY_LABEL, Stamp
from newsreel.model.values import Journal
from newsreel.spark.errors import CheckpointError
from newsreel.spark.jvm.checkpoint import read_checkpoint
from newsreel.spark.pipeline import dead_letters
from newsreel.spark.pipeline.planning.plan import PipelinePlan, PlannedQuery
from newsreel.spark.pipeline.state.changed_tables import ChangedTables
from newsreel.spark.pipeline.state.in_place import SyncedFolder
from newsreel.spark.pipeline.state.lost_input import describe_loss, lacking, lost_inputs
from newsreel.spark.pipeline.state.packs import PACK_SUFFIX, SAVED, SavedCheckpoint
from newsreel.spark.schemas import TRANSACTIONAL
from newsreel.spark.sink.commit_log import BATCH, QUERY, CommitLog
from newsreel.store.urls import local_folder, open_store
from newsreel.tables.deletion import how_to_erase
from newsreel.tables.latest import latest_label
from newsreel.tables.making import build_specs, make_journals, next_build, table_specs
from newsreel.tables.pipeline_status import BUILD, Progress, is_of_build

# Of these registers, of the digests in them, and of the checkpoint wherever it is kept.
_VERSION = "checkpoint-version"
# Set once the build's journals exist.
_LOGIC = "logic"
_LAYOUT = "layout"
# A digest of what its inputs lacked already when the build began. Release 0.1.0 set none.
_LACKED = "lacked"
_CAUGHT_UP = "caught-up"
_MAX_ERROR_CHARACTERS = 2000


class Build:
    def __init__(
        self,
        client: BlockingJournalClient,
        plan: PipelinePlan,
        query: PlannedQuery,
        checkpoints: Path | None,
    ) -> None:
        self.query = query
        self.log = CommitLog(client, f"pipelines/{query.name}")
        self.sources = {name: plan.selectors[name] for name in query.streams}
        self._inputs = self.sources | {name: plan.selectors[name] for name in query.statics}
        self._client = client
        self._definition = {_LOGIC: plan.logic(query), _LAYOUT: plan.layout(query)}
        self._checkpoints = checkpoints
        self._uses_letters = plan.uses_letters(query)
        self._prefix = f"{RESERVED_FOLDER}/checkpoints/{query.name}/"
        self._saved: SavedCheckpoint | None = None
        self._in_place: SyncedFolder | None = None
        # Of its tables, as they were last checked.
        self.stamps: dict[str, Stamp] = {}

    @property
    def has_named_folder(self) -> bool:
        return self._checkpoints is not None

    def checkpoint(self) -> Path:
        """The folder for Spark's checkpoint. Call this within `exclusive`."""
        recorded = self.log.registers()
        if self._saved is not None:
            return self._saved.folder(_loose_folder(recorded))
        if self._in_place is None:
            folder = self._folder()
            assert folder is not None
            folder /= _loose_folder(recorded)
            if SAVED in recorded:
                self._take_over_packs().move_to(folder)
            self._in_place = SyncedFolder(folder, int(recorded.get(BATCH, -1)))
        return self._in_place.folder

    def save_checkpoint(self) -> None:
        """Call this before a batch is written, so that no commit is ahead of the checkpoint."""
        if checkpoint := self._saved or self._in_place:
            checkpoint.save()

    def replays_last_batch(self) -> bool:
        """Whether its rows are committed and its state is not. Call this within `exclusive`."""
        found = read_checkpoint(open_store(self.checkpoint()), "")
        return found is not None and found.finished < int(self.log.registers().get(BATCH, -1))

    def needs_start(self, *, rebuild: bool) -> bool:
        """Whether to start afresh. Raises if neither that nor going on is safe. Writes nothing."""
        name, recorded, journals = self.query.name, self.log.registers(), self._journals()
        PIPELINE_CHECKPOINT.check(int(recorded.get(_VERSION, 1)), f"the state of {name!r}")
        # Someone may have deleted the table, and made another of its name.
        foreign = BUILD not in recorded or (
            _LOGIC in recorded and not is_of_build(name, journals, recorded)
        )
        if foreign and self.has_rows():
            raise InvalidInputError(
                f"the table {name!r} already has rows that no pipeline wrote. Choose another name. "
                + how_to_erase(name)
            )
        if rebuild or foreign or _LOGIC not in recorded:
            return True
        changed = [part for part, digest in self._definition.items() if recorded[part] != digest]
        if BATCH not in recorded:
            return bool(changed)
        if _LAYOUT in changed:
            raise self.refusal(
                f"the input, key, partitions, grouping, watermark or deduplication of {name!r} "
                "changed since its rows were written. Change it back"
            )
        if SAVED not in recorded:
            self._check_loose_files(recorded)
        return False

    def has_new_query(self) -> bool:
        return self.log.registers().get(_LOGIC) != self._definition[_LOGIC]

    def has_moved_columns(self, spark: SparkSession) -> bool:
        """Whether a name in the query means another column or table than at its last batch."""
        return bool(self._tables().unless_kept(spark))

    def check_tables(self, spark: SparkSession, *, keep: bool = False) -> None:
        """Refuse to go on if a change to its tables would make its rows wrong. Writes nothing."""
        tables = self._tables()
        if BATCH in self.log.registers():
            cause = tables.beyond_keeping() or ("" if keep else tables.unless_kept(spark))
            if cause:
                raise self.refusal(cause)
        self.stamps = tables.stamps

    def have_tables_changed(self) -> bool:
        return self._tables().stamps != self.stamps

    def keep_rows(self) -> None:
        """Go by the tables' columns as they were last checked."""
        if (progress := self.log.progress()) and progress.tables != self.stamps:
            self.log.set_registers({}, replace(progress, tables=self.stamps))

    def lost_inputs(self, but: Collection[str] = ()) -> list[str]:
        """A clause for each input that no longer has all that this build read of it."""
        progress, lacked = self.log.progress(), self.log.registers().get(_LACKED)
        return lost_inputs(self._client, self._inputs, progress, lacked, {*but, self.query.name})

    def record_inputs(self) -> None:
        """For a build that has read nothing, once the tables that it reads have started."""
        self.log.set_registers({_LACKED: lacking(self._client, self._inputs)})

    def has_rows(self) -> bool:
        return any(self._client.head(journal.name).offset for journal in self._journals())

    def has_results(self) -> bool:
        """Before its first row, they may be dead letters, or open windows and unmatched rows."""
        recorded = self.log.registers()
        is_ours = is_of_build(self.query.name, self._journals(), recorded)
        return self.has_rows() or (is_ours and BATCH in recorded)

    def start(self) -> None:
        """Replace the table with an empty one. If this is cut short, the next run does it again."""
        table, recorded, found = self.query.name, self.log.registers(), self._journals()
        last, least = int(recorded.get(BUILD, 0)), inner(self._client).call(next_build, table)
        # A table that the user made beforehand keeps its number of partitions.
        is_users = not (last and is_of_build(table, found, recorded))
        count = self.query.table.partitions or (len(found) if is_users else 0) or 1
        for number in itertools.count(max(last + 1, least)):
            cleared = dict.fromkeys((_LOGIC, _LAYOUT, _LACKED, _CAUGHT_UP, QUERY, BATCH, SAVED))
            begun = {BUILD: str(number), _VERSION: str(PIPELINE_CHECKPOINT.version)}
            self.log.set_registers(cleared | begun, Progress(self.sources))
            old = self._journals()
            specs = build_specs(self._model(old), count, number)
            names = {journal.name for journal in old}
            gone = sorted(names - {spec.name for spec in specs})
            if len(gone) < len(names):
                # The user's empty table stays the same table, for those who wait for its rows.
                self._client.apply(*specs, *(Change(name, None) for name in gone))
            else:
                inner(self._client).call(make_journals, specs, gone)
            # A deleted journal of the same name leaves files, which the new one would read.
            if not self.has_rows():
                break
        # Only a journal that was appended to keeps its name from the next table, once deleted.
        self._client.append(specs[0].name, b"")
        if folder := self._folder():
            for checkpoint in folder.glob("build=*"):
                shutil.rmtree(checkpoint)
            for pack in folder.glob(f"*{PACK_SUFFIX}"):
                pack.unlink()
        self.record_definition()

    def record_definition(self) -> None:
        if not self._definition.items() <= self.log.registers().items():
            self.log.set_registers(self._definition)
        if self._uses_letters or self.has_dead_letters():
            self.dead_letter_journal()

    def dead_letter_journal(self) -> str:
        """It is made if need be."""
        letters, number = self.query.table.letters, self.log.registers()[BUILD]
        return dead_letters.prepare(self._client, letters, self.query.name, number)

    def has_dead_letters(self) -> bool:
        letters = self.query.table.letters
        return bool(dead_letters.journals_of(self._client, letters, self.query.name))

    def record_error(self, error: str | None) -> None:
        """Note what stopped the query, for `tables list` and the console; None once it runs."""
        progress, error = self.log.progress(), error and error[:_MAX_ERROR_CHARACTERS]
        if progress is not None and progress.error != error:
            self.log.set_registers({}, replace(progress, error=error))

    def is_caught_up(self, input_digest: str) -> bool:
        return self.log.registers().get(_CAUGHT_UP) == input_digest

    def record_caught_up(self, input_digest: str | None) -> None:
        self.log.set_registers({_CAUGHT_UP: input_digest})

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other runs off the table's checkpoint. A bucket has no locks: the last run wins."""
        if (folder := self._folder()) is None:
            self._saved = self._take_over_packs()
            with contextlib.closing(self._saved):
                yield
            return
        self._in_place = None
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(
                    f"another run is computing {self.query.name!r}. Wait for it, or stop it."
                ) from None
            yield

    def _take_over_packs(self) -> SavedCheckpoint:
        return SavedCheckpoint(open_store(self.log.store()), self._prefix, self.log)

    def _check_loose_files(self, recorded: Mapping[str, str]) -> None:
        """Refuse any but those that the last commit was made with."""
        loose = _loose_folder(recorded)
        if (folder := self._folder()) is None:
            store, path = open_store(self.log.store()), f"{self._prefix}{loose}/"
            place = f"{path} in {store.url}"
        else:
            store, path, place = open_store(folder), f"{loose}/", str(folder / loose)
        found = read_checkpoint(store, path)
        if found is None or found.query != recorded[QUERY] or found.begun < int(recorded[BATCH]):
            fault = f"is missing from {place} or is out of date, so going on would repeat rows."
        # Read again, since another run may have committed more meanwhile.
        elif found.finished > int(self.log.registers().get(BATCH, -1)):
            fault = (
                f"at {place} is newer than the table, so going on would skip rows. If a newer "
                "store was copied over this one, run `newsreel journals restore` on it with a new "
                "data folder or cluster."
            )
        else:
            return
        raise self.refusal(
            f"the checkpoint of {self.query.name!r} {fault} Put back the checkpoint that its last "
            "rows were written with, name the folder that has it with `checkpoints:`"
        )

    def refusal(self, cause_and_remedy: str) -> CheckpointError:
        """A rebuild comes last, as the one remedy that can lose rows."""
        return CheckpointError(
            f"{cause_and_remedy}, or run with `--rebuild {self.query.name}` to compute it again."
            + describe_loss(self.lost_inputs())
        )

    def _folder(self) -> Path | None:
        """Where the table's checkpoints stay; None if the store is not a folder."""
        if self._checkpoints is not None:
            return self._checkpoints.resolve() / self.query.name
        store = self.log.store()
        if (folder := local_folder(store)) is None:
            return None
        if not folder.is_dir():
            raise InvalidInputError(
                f"Spark cannot keep checkpoints in {store}, which is not a folder of this machine. "
                "Name one with `checkpoints:` at the top of the pipeline."
            )
        return folder / self._prefix

    def _journals(self) -> list[Journal]:
        return self._client.journals(f"{TABLE}={self.query.name}")

    def _tables(self) -> ChangedTables:
        progress = self.log.progress()
        known = progress.tables if progress else {}
        return ChangedTables(self._client, self.query, self._inputs, known)

    def _model(self, old: list[Journal]) -> JournalSpec:
        """A partition of the next build, with any settings that the user gave the table before."""
        shape, settings = self.query.shape, asdict(old[0].spec) if old else {}
        labels = {
            label: value
            for label, value in settings.get("labels", {}).items()
            if label in (CONTENT_TYPE, UUID_KEY_LABEL) or label not in TABLE_LABELS
        }
        labels |= TRANSACTIONAL
        if shape.latest_per is not None:
            labels |= latest_label(shape.latest_per)
        settings |= {"name": self.query.name, "schema": shape.schema, "labels": labels}
        return table_specs(**settings, key=self.query.table.key)[0]


def _loose_folder(recorded: Mapping[str, str]) -> str:
    # Whoever may append to the commit log sets this, and the folder may be replaced whole.
    if not recorded[BUILD].isdecimal():
        raise CheckpointError(
            f"the register {BUILD!r} of the table's commit log is {recorded[BUILD]!r}, which no "
            "pipeline wrote. Set it back to the number of the table's build."
        )
    return f"build={recorded[BUILD]}"
