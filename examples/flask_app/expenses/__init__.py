"""With no variables set it runs on SQLite, with the worker inside the development server."""

import os

from flask import Flask

from expenses.models import db
from expenses.views import flow, pages


def create_app() -> Flask:
    database_url = os.environ.get("DATABASE_URL", "sqlite:///expenses.db")
    redis_url = os.environ.get("REDIS_URL")
    app = Flask(__name__)
    app.config.update(
        SQLALCHEMY_DATABASE_URI=database_url.replace("postgresql://", "postgresql+psycopg://"),
        CELERY={"broker_url": redis_url},
        FANFLOW={"include": ["expenses.workflows"], "embedded": not redis_url},
    )
    db.init_app(app)
    flow.init_app(app)
    app.register_blueprint(pages)

    @app.cli.command("init-db")
    def init_db() -> None:
        """Create the app's tables and fanflow's."""
        db.create_all()
        flow.migrate()

    return app
