"""A Flask application made by a factory. As a Celery app it is configured by two variables."""

import os

from flask import Flask, current_app, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from fanflow import step, workflow
from fanflow.flask import FanflowExtension

db = SQLAlchemy()
flow = FanflowExtension()


class Note(db.Model):
    name = db.Column(db.String(50), primary_key=True)


@step(max_attempts=1)
def inspect_then_spoil(number: int) -> list:
    seen = [current_app.name, list(g), db.session.scalar(text("SELECT 1"))]
    g.left_behind = number
    if number == 0:
        db.session.add(Note(name=None))
        db.session.flush()
    return seen


@step
async def app_name() -> str:
    return current_app.name


@step
def has_note(name: str) -> bool:
    return db.session.get(Note, name) is not None


@workflow
def spoiling():
    return inspect_then_spoil.try_each(range(3), max_parallel=1)


@flow.on_error
def note_error(event, error):
    db.session.add(Note(name=f"{event.node} {list(g)}"))
    db.session.commit()


def create_app(database_url, broker_url=None, name="shop", **config):
    app = Flask(name)
    app.config["SQLALCHEMY_DATABASE_URI"] = database_url.replace("postgresql:", "postgresql+psycopg:")
    app.config["CELERY"] = {"broker_url": broker_url}
    app.config["FANFLOW"] = {"include": [__name__], "sweep_interval": 3600, **config}
    db.init_app(app)
    flow.init_app(app)
    with app.app_context():
        db.create_all()
    return app


if "SITE_DATABASE" in os.environ:
    celery = create_app(os.environ["SITE_DATABASE"], os.environ["SITE_BROKER"]).extensions["celery"]
