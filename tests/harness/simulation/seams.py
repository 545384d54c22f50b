"""Gives the product a simulated store, threads and small limits for one run, and watches it."""

import asyncio
import contextlib
import functools
import logging
import sys

from newsreel.broker.replication.core import append_state
from newsreel.broker.replication.core.commit_state import CommitState
from newsreel.broker.replication.core.takeover import Takeover
from newsreel.broker.replication.takeover_driver import TakeoverDriver
from newsreel.broker.spool import disk_health, group_commit, recovery, wal
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.storage import calls as store_calls
from newsreel.broker.storage import tails
from newsreel.records import index
from newsreel.store import notes
from tests.harness.simulation.history import Proposal

# As small as the client's first batch allows, so that modest appends are staged and sent in parts.
INLINE_BYTES = 1024
_PACKAGES = ("newsreel.broker.", "newsreel.client.", "newsreel.cluster.", "newsreel.wire.")
_PACKAGES += ("newsreel.store.listing", "newsreel.records.")
_ABSENT = object()


class MemoryStagedAppend:
    def __init__(self, staging):
        self.size = 0
        self._data = b""

    def add(self, data):
        self._data += data
        self.size = len(self._data)

    def read(self, position, size):
        return self._data[position : position + size]

    def close(self):
        self._data = None


class _Tracer(logging.Handler):
    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def emit(self, record):
        process = asyncio.get_running_loop()
        if record.exc_info:
            process.report(record.exc_info[1])
        elif process.alive:
            self._scheduler.say(f"{process.name} logs: {record.getMessage()}")


@contextlib.contextmanager
def simulated(world, max_writers):
    scheduler, store = world.scheduler, world.store
    with contextlib.ExitStack() as stack:

        def put(owner, name, value):
            old = vars(owner).get(name, _ABSENT)
            undo = (delattr, owner, name) if old is _ABSENT else (setattr, owner, name, old)
            stack.callback(*undo)
            setattr(owner, name, value)

        for name, value in _stand_ins(store).items():
            for module in _modules_with(name):
                put(module, name, value)
        put(notes, "open_store", lambda url: store)
        put(tails, "open_store", lambda url: store)
        put(index, "open_store", lambda url: store)
        put(store_calls.Threads, "run", _run_in_thread)
        put(disk_health, "PROBE_BYTES", 64 << 10)
        put(append_state, "MAX_WRITERS", max_writers)
        put(append_state, "MAX_WRITERS_WHEN_CLOSED", max(1, max_writers // 2))
        put(group_commit, "HALF_BYTES", scheduler.random.choice((500, 5000, 1 << 20)))
        put(wal, "MAX_PENDING_BYTES", scheduler.random.choice((1500, 1 << 20, 1 << 20)))
        watch = functools.partial(_watch, put)
        _count_paths(scheduler, watch)
        _report_proposals(world, watch)
        logger = logging.getLogger("newsreel")
        put(logger, "handlers", [_Tracer(scheduler)])
        put(logger, "propagate", False)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
        yield


def _stand_ins(store):
    return {
        "MAX_INLINE_BYTES": INLINE_BYTES,
        "StagedAppend": MemoryStagedAppend,
        "list_fragments": store.list_fragments,
        "read_fragment": store.read_fragment,
        "write_fragment": store.write_fragment,
    }


@functools.cache
def _modules_with(name):
    loaded = [module for path, module in sys.modules.items() if path.startswith(_PACKAGES)]
    found = [module for module in loaded if name in vars(module)]
    assert found, f"the product no longer has {name!r}: give the simulator its successor"
    return found


async def _run_in_thread(_, function):
    return await asyncio.get_running_loop().run_in_executor(None, function)


def _watch(put, owner, name, observer):
    """Show the observer the result and arguments of each real call, changing nothing."""
    real = getattr(owner, name)

    def watched(*args, **options):
        result = real(*args, **options)
        observer(result, *args)
        return result

    put(owner, name, watched)


def _report_proposals(world, watch):
    proposals = {}

    def began(_, driver, journal, members):
        history = world.named(journal.name).history
        proposals[driver._takeover] = history.proposals[driver._epoch] = Proposal(members)

    def testified(_, takeover, member, testimony):
        if testimony is not None:
            proposals[takeover].ends[member] = testimony.end

    watch(TakeoverDriver, "__init__", began)
    watch(Takeover, "testified", testified)


def _count_paths(scheduler, watch):
    """Show which paths a run has taken."""

    def note(path, detail=""):
        scheduler.note(f"path: {path}", f"{asyncio.get_running_loop().name} {detail}")

    def created(spool, log, name, handover):
        kind = "non-empty" if handover.start < handover.end else "empty"
        span = f"{handover.start}..{handover.end}"
        note(f"{kind} hand-over", f"joins {handover.epoch} with {span} from {handover.witness!r}")

    def sequenced(record, primary, requests, plan, now):
        decided = {(one.writer, one.sequence) for one in record.decisions}
        for _, request in requests:
            remembered = [one[0] for one in primary.replica.append_state.outcomes(request.writer)]
            if (request.writer, request.sequence) not in decided:
                hit = request.sequence in remembered
                note("repeat recognised" if hit else "append out of order or forgotten")

    def succeeded(record, *_):
        if record is None:
            note("takeover lost a race")

    def recovered(spool, *_):
        if spool is not None:
            trust = "trusted" if spool.intact else "distrusted"
            note(f"spool {trust}", f"{spool.epoch} {spool.ranges} known {spool.replica.known}")

    watch(Spool, "create", created)
    watch(Spool, "roll", lambda *_: note("roll"))
    watch(CommitState, "part", lambda *_: note("part of a large append"))
    watch(CommitState, "sequence", sequenced)
    watch(Takeover, "successor", succeeded)
    watch(recovery, "recover", recovered)
