"""A project that is configured through PROJECT, a JSON object that the outer test sets."""

import json
import os
import sys

import pymysql
from sqlalchemy import make_url

PROJECT = json.loads(os.environ["PROJECT"])

pymysql.install_as_MySQLdb()
if PROJECT.get("driver") == "psycopg2":
    # Django takes psycopg 3 whenever it can import it, and fanflow's own connections need it.
    sys.modules["psycopg"] = None
    import django.db.backends.postgresql.base  # noqa: F401

    del sys.modules["psycopg"]


def database(text):
    url = make_url(text)
    engine = url.get_backend_name().replace("sqlite", "sqlite3")
    login = {"USER": url.username, "PASSWORD": url.password or "", "HOST": url.host, "PORT": url.port}
    return {"ENGINE": f"django.db.backends.{engine}", "NAME": url.database, "CONN_MAX_AGE": 60, **login}


SECRET_KEY = "only for tests"
INSTALLED_APPS = ["fanflow.django", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {alias: database(url) for alias, url in PROJECT["databases"].items()}
CELERY_BROKER_URL = PROJECT.get("broker")
FANFLOW = PROJECT.get("fanflow", {})
