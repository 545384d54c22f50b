from newsreel.testing import StoreContract
from tests.consumer.state.maps import OnJSONFile, OnPostgres, OnRocksDB, OnSQLite


class TestSQLite(OnSQLite, StoreContract):
    pass


class TestRocksDB(OnRocksDB, StoreContract):
    pass


class TestJSONFile(OnJSONFile, StoreContract):
    pass


class TestPostgres(OnPostgres, StoreContract):
    pass
