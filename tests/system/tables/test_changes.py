"""Random changes to a table among its writers and readers, against a plain model."""

import contextlib
import os

import pytest

import newsreel
from tests.system.tables.model import Scenario

FRAMINGS = ("jsonl", "csv", "jsonl", "protobuf", "jsonl", "avro")
SEEDS = int(os.environ.get("TABLE_SEEDS", 6))


@contextlib.contextmanager
def scenario(client, name, seed):
    made = Scenario(client, name, FRAMINGS[seed % len(FRAMINGS)], seed)
    try:
        yield made
    except BaseException as error:
        error.add_note("\n".join([f"Seed {seed}, in {made.framing}, did:", *made.log]))
        raise


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_reader_agrees_with_the_model(newsreel_broker, seed):
    with (
        newsreel.connect(newsreel_broker.url) as client,
        scenario(client, f"model{seed}", seed) as one,
    ):
        one.run(steps=60)


def test_on_three_brokers_and_from_their_store(newsreel_cluster):
    with newsreel.connect(newsreel_cluster.url) as client, scenario(client, "model", 0) as one:
        one.run(steps=60)
        for journal in client.journals(one.selector):
            client.flush(journal.name)
        with newsreel.connect(journal.stores[0]) as store:
            one.check_stored(store)


def test_a_table_made_again_is_another(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        with scenario(client, "again", 100) as first:
            first.run(steps=20)
        with client.subscribe(first.selector, follow=False) as old:
            assert len(list(old)) == len(first.model.rows)
        for journal in client.journals(first.selector):
            client.delete(journal.name)
        with scenario(client, "again", 101) as second:
            second.run(steps=20)
        with pytest.raises(newsreel.TableChangedError):
            list(client.subscribe(second.selector, follow=False, start=old.position()))
