"""Redis and PostgreSQL servers for the tests."""
