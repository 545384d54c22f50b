"""What every archive holds. Released archives never change, so add to this and alter nothing.

data/           the data folder of a broker that was killed
export/         an export of `trips`
project/        a pipeline that has handled all of `trips`
keys, token     a key file, and a token that it signed, which has expired
position.json   a subscription to `trips`, saved after the trip POSITION_AFTER
postgres.sql    the tables of the consumer InPostgres
"""

import base64
import datetime
import decimal

# A folder refuses GZIP_OFFLOAD_DECOMPRESSION, whose bytes are those of GZIP.
CODECS = ("NONE", "GZIP", "SNAPPY", "ZSTANDARD")
FRAMINGS = ("jsonl", "csv", "protobuf", "avro")

# A journal of bytes has a stored file of each of these.
FIRST, SECOND = b"first\n" * 20, b"second\n" * 20
# Acknowledged after those, and never stored.
UNSTORED = b"unstored\n" * 20
REGISTERS = {"owner": "ada"}

SALES_CSV = """id,item,price,day,paid
1,tea,2.50,2020-01-31,true
2,"bread, rye",4.25,2020-02-29,false
3,smørbrød,,2020-03-01,
"""
SALES = [
    (1, "tea", decimal.Decimal("2.50"), datetime.date(2020, 1, 31), True),
    (2, "bread, rye", decimal.Decimal("4.25"), datetime.date(2020, 2, 29), False),
    (3, "smørbrød", None, datetime.date(2020, 3, 1), None),
]

_SALES = {
    "id": "bigint",
    "item": "string",
    "price": "decimal(8,2)",
    "day": "date",
    "paid": "boolean",
}
_TRIP = {"id": "bigint", "city": "string"}
_JSON = "application/x-ndjson"
# Each one's schema, content type, key, latest-per and number of partitions.
TABLES = {
    "sales_jsonl": (_SALES, _JSON, "item", None, 2),
    "sales_csv": (_SALES, "text/csv", "item", None, 2),
    "sales_protobuf": (_SALES, "application/x-protobuf-fixed", "item", None, 2),
    "sales_avro": (_SALES, "avro/binary", "item", None, 2),
    "trips": (_TRIP, None, None, None, 1),
    "long_trips": (_TRIP, _JSON, None, None, 1),
    "by_city": (
        {"city": "string", "trips": "bigint", "total": "bigint"},
        _JSON,
        None,
        ("city",),
        1,
    ),
    **{
        f"in_{kind}": ({}, _JSON, None, None, 1)
        for kind in ("json", "rocksdb", "sqlite", "postgres")
    },
}

# The committed ids of `trips`, which also has one that was rolled back and one that is still open.
TRIPS = range(1, 21)
POSITION_AFTER = 3
TIMER = datetime.datetime(2200, 1, 1, tzinfo=datetime.UTC)

KEY = base64.b64encode(b"an example key, which protects nothing").decode()


def trip(id):
    return {"id": id, "city": ("Oslo", "Bergen")[id % 2]}


def totals(ids):
    """The sum of the ids in each city."""
    trips = [trip(id) for id in ids]
    cities = {one["city"] for one in trips}
    return {city: sum(one["id"] for one in trips if one["city"] == city) for city in cities}
