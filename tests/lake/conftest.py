from tests.support.bucket_fixtures import client, command, local, name, s3, s3_broker, s3_server

__all__ = ["client", "command", "local", "name", "s3", "s3_broker", "s3_server"]
