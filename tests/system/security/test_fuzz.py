"""Seeded nonsense, for a real broker's native protocol and for the reader of spools.

NEWSREEL_FUZZ_ROUNDS multiplies the work.
"""

import asyncio
import contextlib
import os
import random
import typing

import msgspec
import pytest
from msgspec import inspect

from newsreel import Change, JournalSpec
from newsreel.broker.replication.core import records
from newsreel.broker.spool import file as spool_file
from newsreel.broker.spool.recovery import recover_all
from newsreel.broker.spool.wal import WriteAheadLog
from newsreel.client.journals import JournalClient
from newsreel.model.errors import InvalidInputError, NewsreelError
from newsreel.testing import BrokerProcess
from newsreel.testing.security import Secrets
from newsreel.wire import messages as wire
from newsreel.wire.addresses import split_address
from newsreel.wire.frames import PREAMBLE, FrameReader, encode_frame
from tests.harness.simulation.test_spool_recovery import Written
from tests.support.journals import Load

ROUNDS = int(os.environ.get("NEWSREEL_FUZZ_ROUNDS", "1"))
KINDS = typing.get_args(wire.ToBroker)
CHANGE = inspect.type_info(Change)
FUZZED = ["fuzz/one", "fuzz/two"]
GUARDED = "guarded/journal"
# No URL is among them, so nothing here can point a broker at a host.
TEXTS = [*FUZZED * 8, GUARDED, "fuzz/none", "", "..", "a\0b", "é" * 3000, "name", "fuzz/", "\n"]
NUMBERS = [0, 0, 0, 1, 1, 2, 7, 1000, 2**31, 2**62, 2**63 - 1, 2**64 - 1, -1, -(2**63)]


def anything(rng, kind):
    """Plain data that mostly fits a type, with its values at the extremes."""
    if rng.random() < 0.003:
        return rng.choice([None, [], {}, "text", 1.5, [[[[]]]]])
    match kind:
        case inspect.StructType():
            values = {f.encode_name: anything(rng, f.type) for f in kind.fields}
            if not kind.array_like:
                required = {f.encode_name for f in kind.fields if f.required}
                return {k: v for k, v in values.items() if k in required or rng.random() < 0.15}
            return [kind.tag] * (kind.tag is not None) + list(values.values())
        case inspect.UnionType():
            return anything(rng, rng.choice(kind.types))
        case inspect.ListType() | inspect.VarTupleType():
            return [anything(rng, kind.item_type) for _ in range(rng.randrange(3))]
        case inspect.TupleType():
            return [anything(rng, item) for item in kind.item_types]
        case inspect.DictType():
            pairs = ((kind.key_type, kind.value_type) for _ in range(rng.randrange(3)))
            return {str(anything(rng, key)): anything(rng, value) for key, value in pairs}
        case inspect.IntType():
            return rng.choice([number for number in NUMBERS if number >= (kind.ge or 0) - 1])
        case inspect.FloatType():
            return rng.choice([0.0, 1.0, 60.0, -1.0, 1e308, float("inf"), float("nan")])
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.StrType():
            return rng.choice(TEXTS)
        case inspect.EnumType():
            return rng.choice(list(kind.cls)).value
        case inspect.NoneType():
            return None
    return rng.randbytes(rng.choice([0, 1, 30, 3000]))


def frames(rng, kinds, count):
    """Those that decode, since one that does not ends the connection. The last may be either."""
    decoder, made = msgspec.msgpack.Decoder(wire.ToBroker), []
    while len(made) < count:
        kind = rng.choice(kinds)
        message = anything(rng, kind)
        if kind.cls is wire.Apply and rng.random() < 0.9:
            changes = [anything(rng, CHANGE) for _ in range(rng.randint(1, 2))]
            message = [kind.tag, 0, list(map(msgspec.msgpack.encode, changes))]
        if isinstance(message, list) and message[1:] and isinstance(message[1], int):
            message[1] = len(made) + 1 if rng.random() < 0.95 else message[1]
        frame = bytes(encode_frame(message))
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            if len(made) < count - 1:
                decoder.decode(frame[4:])
            made.append(frame)
    return made


async def converse(url, token, sent):
    """Every answer up to that of a last call, which waits for the calls before it to start."""
    reader, writer = await asyncio.open_connection(*split_address(url))
    last = encode_frame(wire.ListBrokers(9999))
    writer.write(PREAMBLE + encode_frame(wire.Authorize(9998, token)) + b"".join(sent) + last)
    answers, parser = [], FrameReader(msgspec.msgpack.Decoder(wire.FromBroker))
    with contextlib.suppress(ConnectionError):
        while 9999 not in (getattr(one, "id", 0) for one in answers):
            if not (data := await reader.read(1 << 20)):
                break
            answers += parser.feed(data)
    writer.transport.abort()
    return answers


async def test_a_broker_keeps_serving_others_whatever_a_client_sends(tmp_path):
    secrets = Secrets(tmp_path / "secrets", tls=False)
    tokens = [secrets.token("all", "prefix=fuzz/")] * 5 + ["", secrets.forged_token()]
    of_clients = [
        inspect.type_info(k) for k in KINDS if k.__struct_config__.tag // 10 not in (5, 6)
    ]
    every_kind = list(map(inspect.type_info, KINDS))
    reads = list(enumerate([FUZZED[0], GUARDED]))
    # Not Appended, which waits for the disk and so seldom comes before its round ends.
    outcomes, wanted = set(), {"Result", "Data", "ForbiddenError", "ProtocolError"}
    with BrokerProcess(tmp_path / "data", secrets=secrets, allow_stores=()) as broker:
        async with JournalClient(broker.url, credentials=secrets.credentials()) as client:
            await client.apply(JournalSpec(GUARDED))
            async with Load(client, [GUARDED], pause=0.02) as load:
                for seed in range(10_000 * ROUNDS):
                    if seed >= 100 * ROUNDS and wanted <= outcomes:
                        break
                    rng = random.Random(seed)
                    await client.apply(*map(JournalSpec, FUZZED))
                    # Any change that the last round asked for may land only now, and an append
                    # to a journal that no broker may take would wait for one.
                    with contextlib.suppress(NewsreelError, TimeoutError):
                        await asyncio.wait_for(client.append(FUZZED[0], b"something to read"), 2)
                    sent = frames(rng, every_kind if seed % 5 == 0 else of_clients, 30)
                    # Chance alone rarely makes a valid read.
                    valid = [wire.Read(9000 + n, one, 0, 9, False, 99) for n, one in reads]
                    sent = [*map(encode_frame, valid), *sent]
                    for answer in await converse(broker.url, rng.choice(tokens), sent):
                        outcomes.add(getattr(answer, "error", type(answer).__name__))
                        assert GUARDED.encode() + b" " not in getattr(answer, "data", b""), seed
                    assert "Traceback" not in broker.output(), seed
            await load.check(client)
        assert broker.terminate() == 0
    assert "Traceback" not in broker.output()
    assert wanted <= outcomes


def mangle(rng, data, others):
    at = rng.randrange(len(data) + 1)
    size = rng.choice([1, 4, 8, 40, 200])
    other = rng.choice(others)
    start = rng.randrange(len(other))
    piece = rng.choice(
        [bytes(size), b"\xff" * size, rng.randbytes(size), other[start:][:size], b""]
    )
    return data[:at] + piece + data[at + rng.choice([0, len(piece), size]) :]


def test_mangled_spools_give_no_wrong_bytes_and_no_false_witness(caplog):
    caplog.set_level("ERROR")
    verdicts = set()
    for seed in range(1000 * ROUNDS):
        written = Written(seed, sync=seed % 2 == 0)
        if seed % 3:
            written.checkpoint()
        rng, files = written.random, list(written.disk.files.values())
        originals = [bytes(file.data) for file in files]
        for file in rng.choices(files, k=rng.randint(1, 3)):
            file.data[:] = mangle(rng, bytes(file.data), originals)
        with contextlib.suppress(InvalidInputError):  # It happens to spell a newer version.
            verdicts.add(written.recover(written.disk))
    assert verdicts == {True, False}


@pytest.mark.parametrize("first", [True, False], ids=["as its header", "after its header"])
def test_nonsense_under_a_good_checksum_does_not_stop_a_broker_from_starting(first, caplog):
    caplog.set_level("ERROR")
    for seed in range(300 * ROUNDS):
        written = Written(seed, sync=False).checkpoint()
        rng, name = written.random, written.disk.names()[-1]
        data, at = written.disk.files[name].data, spool_file._RECORDS_AT
        _, index, begin, _, _, header_end = records.unseal(memoryview(bytes(data)), at)
        details = rng.choice([rng.randbytes(9), b"", b"\x92\x90\xc0", b"\x92\x91\x01\xc0", b"\x80"])
        index, begin = (rng.choice([one, one + 1, 0, 2**64 - 1]) for one in (index, begin))
        record = records.seal(rng.randint(1, 5), index, begin, details, b"" if first else b"x")
        data[at if first else header_end :] = record
        written.disk.files[name].data[spool_file.MARK_AT] ^= 0x80
        spools = recover_all(WriteAheadLog(written.disk))
        assert not any(spool.intact for spool in spools) or first, seed
