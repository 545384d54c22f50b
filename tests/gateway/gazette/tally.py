"""A small application, for Gazette's tools to look at."""

import newsreel.consumer


class Tally(newsreel.consumer.Application):
    sources = "app=tally"
    store = newsreel.consumer.JSONFile()
    hot_standbys = 1

    def consume(self, shard, messages):
        for message in messages:
            shard.db["total"] = shard.db.get("total", 0) + message.value["amount"]
