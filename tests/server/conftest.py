from tests.cli.conftest import alone  # noqa: F401
