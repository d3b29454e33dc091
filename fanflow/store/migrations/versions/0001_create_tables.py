"""Create the tables.

Before a second migration is written, this one must get its own frozen copy of them.
"""

from alembic import op

from fanflow.store.tables import metadata

revision = "0001"
down_revision = None

_PAYLOADS = {
    "runs": ["input"],
    "nodes": ["source", "inputs"],
    "items": ["input", "output"],
    "outputs": ["output"],
}


def upgrade() -> None:
    # MySQL commits each of these by itself, so an attempt that was cut short may have left some.
    metadata.create_all(connection := op.get_bind())
    for table in metadata.tables.values():
        for index in table.indexes:
            index.create(connection, checkfirst=True)
    if connection.dialect.name == "postgresql":
        _tune_postgresql()


def _tune_postgresql() -> None:
    # With room in its page for a row's next version, an update leaves the indexes alone.
    for table, percent in (("items", 40), ("nodes", 70), ("runs", 80), ("leases", 50)):
        op.execute(f"ALTER TABLE fanflow_{table} SET (fillfactor = {percent})")
    # The default method takes longer over a large output than all the rest of its transaction.
    has_lz4 = "SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
    if op.get_bind().exec_driver_sql(has_lz4).scalar():
        for table, columns in _PAYLOADS.items():
            for column in columns:
                op.execute(f"ALTER TABLE fanflow_{table} ALTER {column} SET COMPRESSION lz4")
