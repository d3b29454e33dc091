import os
from collections.abc import Callable

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from benchmarks.job import Job
from benchmarks.sites.views import INCLUDE, app, plain, seconds_for
from benchmarks.systems.on_fanflow import sum_of_squares
from benchmarks.systems.peer_worker import DATABASE_VARIABLE
from fanflow.flask import FanflowExtension

site = Flask(__name__)
site.config.update(
    SQLALCHEMY_DATABASE_URI=os.environ[DATABASE_VARIABLE], FANFLOW={"celery": app, "include": INCLUDE}
)
db, flow = SQLAlchemy(site), FanflowExtension(site)

CALLS: dict[str, Callable[[], object]] = {
    "delay": lambda: plain.delay(10),
    "submit": lambda: flow.submit(sum_of_squares, Job(10)),
    "delay on commit": lambda: (db.session.connection(), db.session.commit(), plain.delay(10)),
    "submit in a transaction": lambda: (
        flow.submit(sum_of_squares, Job(10), connection=db.session),
        db.session.commit(),
    ),
}
site.add_url_rule("/<name>", "timed", lambda name: seconds_for(CALLS[name]))
client = site.test_client()
