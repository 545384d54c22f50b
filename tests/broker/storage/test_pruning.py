"""What pruning deletes besides a journal's files."""

from tests.support.journals import make_journal


async def test_summaries_go_with_their_files(client, newsreel_broker):
    def summarise(file):
        name = f"{file.begin:016x}-{file.sha1}-0123abcd"
        path = newsreel_broker.store / ".newsreel/summaries/v1" / file.journal / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    files = []
    for name in (pruned := await make_journal(client), await make_journal(client)):
        for _ in range(3):
            await client.append(name, b"{}\n")
            await client.flush(name)
        files += await client.fragments(name)
    summaries = [summarise(file) for file in files]
    await client.prune(pruned, end=3, dry_run=True)
    assert all(path.exists() for path in summaries)
    await client.prune(pruned, end=3)
    assert [path for path in summaries if path.exists()] == summaries[1:]
    # A query that had read the file just before is late with its summary.
    summarise(files[0])
    await client.prune(pruned, end=6)
    assert [path for path in summaries if path.exists()] == summaries[2:]
