"""The flow of a Django project, which joins the caller's `atomic()` block."""

from typing import Any

from asgiref.sync import sync_to_async

from fanflow.client.embedded import EmbeddedOnDemand
from fanflow.client.flow import Fanflow
from fanflow.client.outer_transaction import OuterTransaction
from fanflow.client.sqlalchemy_transaction import same_database
from fanflow.django import databases
from fanflow.django.transactions import DjangoTransaction, connection_in_transaction


class DjangoFlow(Fanflow):
    alias: str

    def outer_transaction(self, connection: Any = None, using: str | None = None) -> OuterTransaction | None:
        if connection is not None:
            return super().outer_transaction(connection, using)
        if (found := connection_in_transaction(using, self.alias, _is_in_transaction)) is None:
            return None
        return DjangoTransaction(found, same_database(databases.url_of(found.alias), self.database.url))

    async def asubmit(self, *arguments: Any, **options: Any) -> Any:
        # On the thread where the request's queries run, and so in its transaction if it has one.
        submit: Any = self.submit
        return await sync_to_async(submit)(*arguments, **options)


class EmbeddedDjangoFlow(DjangoFlow, EmbeddedOnDemand):
    pass


def _is_in_transaction(connection: Any) -> bool:
    return bool(
        connection.in_atomic_block or (connection.connection is not None and not connection.autocommit)
    )
