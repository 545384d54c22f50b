from tests.messages.conftest import client, make_table

__all__ = ["client", "make_table"]
