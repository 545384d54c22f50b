import secrets

import pytest

from tests.messages.conftest import client, make_table

__all__ = ["client", "make_table"]


@pytest.fixture
def name():
    return f"t{secrets.token_hex(5)}"
