"""Alembic migrations. Each only adds, so that the release before keeps running during a deploy."""
