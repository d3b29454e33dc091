"""Create the tables.

Before a second migration is written, this one must get its own frozen copy of them.
"""

from alembic import op

from fanflow.store.tables import metadata

revision = "0001"
down_revision = None


def upgrade() -> None:
    metadata.create_all(op.get_bind(), checkfirst=False)
