import uuid

import pytest


class Rows:
    """A keyed table whose rows count from 0, and the name of a group."""

    def __init__(self, client, partitions):
        self.name = f"t{uuid.uuid4().hex[:12]}"
        self.group = f"g-{self.name}"
        self.selector = f"table={self.name}"
        self.count = 0
        self._client = client
        self.make(partitions)

    def make(self, partitions):
        schema = {"id": "bigint", "key": "bigint"}
        table = self._client.create_table(
            self.name, schema=schema, key="key", partitions=partitions
        )
        self.journals = list(table.journals)

    def add(self, count):
        ids = range(self.count, self.count + count)
        with self._client.publisher(self.selector) as publisher:
            for id in ids:
                publisher.publish({"id": id, "key": id % 16})
        self.count += count
        return list(ids)

    def subscribe(self, **options):
        options = {"group": self.group, "refresh_seconds": 0.05, "lease_seconds": 3} | options
        return self._client.subscribe(options.pop("selector", self.selector), **options)

    def rest(self, **options):
        """The ids of all that the group has not done."""
        return sorted(one.value["id"] for one in self.subscribe(follow=False, **options))

    def status(self):
        return self._client.group(self.group)


@pytest.fixture
def make_rows(client):
    return lambda partitions=1, client=client: Rows(client, partitions)
