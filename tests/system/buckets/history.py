"""Journals of a few known files."""

import random

from newsreel import FragmentSpec, JournalSpec
from newsreel.store.urls import open_store
from newsreel.testing import wait_until


def write(client, name, files=4, size=1000, *, labels=None, **plan):
    """Store `files` files of `size` bytes each, and return their content."""
    client.apply(JournalSpec(name, labels or {}, fragment=FragmentSpec(**plan)))
    content = random.Random(name).randbytes(files * size // 2).hex().encode()
    for begin in range(0, len(content), size):
        client.append(name, content[begin : begin + size])
        client.flush(name)
    return content


def read(client, name, offset=None, **options):
    return b"".join(chunk.data for chunk in client.read(name, offset, **options))


def noted(bucket, name):
    """A reader with no broker knows a journal by a note, which is written in the background."""
    wait_until(lambda: bucket.journals(f"name={name}"), what="the journal's note")


def rewrite(fragment, change):
    store = open_store(fragment.store)
    store.put(fragment.path, [change(b"".join(store.get(fragment.path)))])


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def truncated(data):
    return data[:-10]
