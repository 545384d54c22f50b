import itertools

import newsreel
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.messages.subscribe.assembler import Assembler


def test_a_start_deep_in_a_transaction_decodes_little_of_it(newsreel_broker, monkeypatch):
    """Another writer's rows lie among its own, and its ACK leaves out the last thousand."""
    name, framing, producer = "deep/starts", JsonFraming(), uuids.Producer()
    stamps = [producer.next(uuids.CONTINUE_TXN) for _ in range(9000)]
    frames = [framing.encode({"id": id, "pad": "x" * 1000}, one) for id, one in enumerate(stamps)]
    frames[100:100] = frames[90:100]
    frames.insert(4000, b'{"id":-1}\n')
    ack = uuids.build(*uuids.parse(stamps[7999])[:2], uuids.ACK_TXN)
    decoded, add = [], Assembler.add

    def counting(self, chunk, *more):
        decoded.append(len(chunk.data) if chunk else 0)
        return add(self, chunk, *more)

    monkeypatch.setattr(Assembler, "add", counting)
    with newsreel.connect(newsreel_broker.url) as client:
        client.apply(newsreel.JournalSpec(name))
        for first in range(0, len(frames), 500):
            client.append(name, b"".join(frames[first : first + 500]))
        client.append(name, framing.acknowledgement(ack) + b'{"id":8000}\n')
        for number in (1, 2, 3456, 7000, 8000):
            decoded.clear()
            start = newsreel.Numbers(number)
            with client.subscribe(f"name={name}", start=start, follow=False) as messages:
                found = [(one.number, one.value["id"]) for one in itertools.islice(messages, 2)]
            assert found == [(number, number - 1), (number + 1, number)]
            assert sum(decoded) < 4 << 20
