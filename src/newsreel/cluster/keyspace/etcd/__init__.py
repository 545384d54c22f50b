"""The keyspace in etcd. Importing this package loads no HTTP client."""
