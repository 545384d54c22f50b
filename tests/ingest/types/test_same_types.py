"""A file that is ingested, and its lines in a table with no schema, get the same types."""

import random

from newsreel.messages.inference import schema_of
from newsreel.tables.making import ensure_table
from tests.support.journals import append_unchecked

SCALARS = [
    ["0", "-0", "7", "-2147483649", "9223372036854775807"],
    ["9007199254740993", "9223372036854775808", "1" + "0" * 40],
    ["1.5", "2.0", "1E2", "-3e-7", "0.30000000000000004"],
    ["0.12345678901234567", "0.1234567890123456789012", "1e999", "1.00000000000000000001e3"],
    ['"a"', '""', '"12"', '"null"', '"\\n\\u00e9"'],
    ['"NaN"', '"-Infinity"', "1.5"],
    ["true", "false"],
    ["null"],
]


def random_column(rng, depth=0):
    """A function that gives the text of one value."""
    choice = rng.random() if depth < 3 else 0
    if choice < 0.5:
        texts = rng.choice(SCALARS)
        return lambda: rng.choice(texts)
    one, other = random_column(rng, depth + 1), random_column(rng, depth + 1)
    if choice < 0.65:
        return lambda: rng.choice([one, other])()
    if choice < 0.8:
        return lambda: f"[{', '.join(one() for _ in range(rng.randrange(3)))}]"
    return random_object(
        rng, dict(zip(rng.sample(["a", "A", "b c", "d"], 2), [one, other], strict=True))
    )


def random_object(rng, fields):
    def text():
        pairs = (f'"{name}": {value()}' for name, value in fields.items() if rng.random() < 0.8)
        return f"{{{', '.join(pairs)}}}"

    return text


def check(table, lines, **options):
    client, data = table.client, "".join(f"{line}\n" for line in lines).encode()
    plain = ensure_table(client, f"{table.name}_plain", None)
    append_unchecked(client, plain.journal_names[0], data)
    schema = table.load(data, "data.jsonl", **options).schema
    assert schema_of(client, plain) == schema
    # Each line fits those types, or this raises.
    with client.subscribe(plain.selector, follow=False) as subscription:
        assert sum(batch.num_rows for batch in subscription.arrow()) == len(lines)
    return schema


def test_random_values(table):
    prefix = table.name
    for seed in range(8):
        rng, table.name = random.Random(seed), f"{prefix}_{seed}"
        record = random_object(rng, {f"c{i}": random_column(rng) for i in range(60)})
        check(table, [record() for _ in range(rng.randrange(1, 8))])


def test_what_python_and_windows_write(table):
    assert check(table, ['\ufeff{"n": 1}\r', '{"n": NaN}']) == {"n": "double"}


def test_ingest_reads_strings_as_dates_unless_all_text(table):
    lines = ['{"day": "2024-01-31"}']
    assert table.load(lines[0], "data.jsonl", dry_run=True).schema == {"day": "date"}
    assert check(table, lines, all_text=True) == {"day": "string"}
