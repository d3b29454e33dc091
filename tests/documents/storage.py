from sqlalchemy import MetaData, select

from tests.support.statements import connect


def count_characters(database_url: str) -> int:
    """Of all rows as text: what is stored, whatever the database compresses or has yet to vacuum."""
    with connect(database_url) as connection:
        (metadata := MetaData()).reflect(connection)
        rows = (row for table in metadata.tables.values() for row in connection.execute(select(table)))
        return sum(len(str(value)) for row in rows for value in row if value is not None)
