"""Create the tables.

Before a second migration is written, this one must get its own frozen copy of them.
"""

from alembic import op

from fanflow.store.tables import metadata

revision = "0001"
down_revision = None


def upgrade() -> None:
    # MySQL commits each of these by itself, so an attempt that was cut short may have left some.
    metadata.create_all(connection := op.get_bind())
    for table in metadata.tables.values():
        for index in table.indexes:
            index.create(connection, checkfirst=True)
