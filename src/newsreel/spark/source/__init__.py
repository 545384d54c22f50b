"""From a table's bytes to committed rows. Nothing here needs a SparkSession.

Each step uses only those after it:

    readers                      what Spark calls, for the format
    batch_plan, latest           a batch read's tasks, and those that give each key's latest row
    bounds, whole_ends           where a read starts and ends, so that it cuts no transaction
    journal_plan                 which blocks a query reads, and which of their rows are committed
    block_index                  lists a plan's files, and finds or makes their summaries
    summaries, tasks             one pass over a range: to describe it, or to give its rows
    sequencing, numbering        which runs of messages commit, and their records' numbers
    seeks                        marks and times, from the journals' indexes
    journal_bytes                from the store, and from a broker for what is not stored yet
"""
