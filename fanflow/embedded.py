"""Embedded mode: SQLite, fakeredis and a Celery worker in this process, running the same code."""

from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import URL

from fanflow.client import Fanflow
from fanflow.runtime import wiring
from fanflow.runtime.board import Board, Connect
from fanflow.runtime.celery_courier import CeleryCourier
from fanflow.runtime.embedded import EmbeddedCelery, EmbeddedWorker
from fanflow.runtime.engine import Courier
from fanflow.settings import Keywords


class Embedded(Fanflow):
    def __init__(self, path: str | PathLike[str] | None, concurrency: int, keywords: Keywords) -> None:
        with ExitStack() as stack:
            if not keywords.get("database_url"):
                file = path or Path(stack.enter_context(TemporaryDirectory(prefix="fanflow-")), "runs.db")
                keywords = {
                    **keywords,
                    "database_url": URL.create("sqlite", database=str(Path(file).absolute())),
                }
            app = EmbeddedCelery()
            super().__init__(app, **keywords)
            stack.callback(super().close)
            self.registry.load()
            self.migrate()
            stack.callback(EmbeddedWorker(app, concurrency).stop)
            self._running = stack.pop_all()

    def close(self) -> None:
        """Stop the worker, once the handlers that are running have returned."""
        self._running.close()

    def _find_redis(self) -> Connect:
        return wiring.fake_redis()

    def _make_courier(self, board: Board) -> Courier:
        return CeleryCourier(self.app, board, self.settings.namespace, one_queue=True)
