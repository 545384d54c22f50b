"""A map of text in each store."""

import pytest

from newsreel.consumer.state import JSONFile, Postgres, RocksDB, SQLite
from newsreel.testing.store_host import StoreMap


class OnSQLite(StoreMap):
    @pytest.fixture
    def store(self):
        return SQLite()

    def prepare(self, db):
        db.execute("CREATE TABLE IF NOT EXISTS map (key TEXT PRIMARY KEY, value TEXT)")

    def put(self, db, key, value):
        if value is None:
            db.execute("DELETE FROM map WHERE key = ?", (key,))
        else:
            db.execute("INSERT OR REPLACE INTO map VALUES (?, ?)", (key, value))

    def items(self, db):
        assert db.pragma("integrity_check") == "ok"
        return dict(db.execute("SELECT * FROM map"))


class OnRocksDB(StoreMap):
    @pytest.fixture
    def store(self):
        return RocksDB()

    def put(self, db, key, value):
        if value is None:
            db.delete(key)
        else:
            db[key] = value

    def items(self, db):
        return dict(db.items())


class OnJSONFile(StoreMap):
    @pytest.fixture
    def store(self):
        return JSONFile()

    def put(self, db, key, value):
        if value is None:
            db.pop(key, None)
        else:
            db[key] = value

    def items(self, db):
        return dict(db)


class OnPostgres(StoreMap):
    @pytest.fixture
    def store(self, postgres):
        return Postgres(postgres.new_database())

    def prepare(self, db):
        db.execute("CREATE TABLE IF NOT EXISTS map (key text PRIMARY KEY, value text)")

    def put(self, db, key, value):
        db.execute("DELETE FROM map WHERE key = %s", (key,))
        if value is not None:
            db.execute("INSERT INTO map VALUES (%s, %s)", (key, value))

    def items(self, db):
        return dict(db.execute("SELECT * FROM map").fetchall())
