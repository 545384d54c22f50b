"""Pipelines: a graph of tables, checked whole and then brought up to date.

Each part uses only those after it:

    running        a Spark stream for each query, and the writing of its batches
    state          what is remembered of each table: its build and its checkpoint
    planning       the queries, checked and put in order with nothing written
    dead_letters   the table of what a query sets aside
    definition     the file, as values
"""
