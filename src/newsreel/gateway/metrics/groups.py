"""The metrics of groups."""

from newsreel.client.journals import JournalClient
from newsreel.gateway.metrics.scrape import Scrape
from newsreel.messages.groups.operations import list_groups


async def group_metrics(scrape: Scrape, client: JournalClient) -> bool:
    """Says whether every group's lag is known."""
    groups = await list_groups(client)
    members = {one.name: len(one.members) for one in groups}
    records = {one.name: one.lag_records for one in groups if one.lag_records is not None}
    seconds = {one.name: one.lag_seconds for one in groups if one.lag_seconds is not None}
    scrape.gauge("newsreel_group_members", "Its live members.", members, "group")
    scrape.gauge("newsreel_group_lag_records", "Records that it has yet to do.", records, "group")
    scrape.gauge("newsreel_group_lag_seconds", "The age of the oldest of those.", seconds, "group")
    return len(records) == len(groups)
