import os
from collections.abc import Callable

import django
from django.conf import settings
from django.db import transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from sqlalchemy import make_url

from benchmarks.job import Job
from benchmarks.sites.views import INCLUDE, app, plain, seconds_for
from benchmarks.systems.on_fanflow import sum_of_squares
from benchmarks.systems.peer_worker import DATABASE_VARIABLE
from fanflow.django import flow

url = make_url(os.environ[DATABASE_VARIABLE])
address = {
    "NAME": url.database,
    "USER": url.username,
    "PASSWORD": url.password,
    "HOST": url.host,
    "PORT": url.port,
}
settings.configure(
    INSTALLED_APPS=["fanflow.django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": 600, **address}},
    FANFLOW={"celery": app, "include": INCLUDE},
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["testserver"],
)
django.setup()

CALLS: dict[str, Callable[[], object]] = {
    "delay": lambda: plain.delay(10),
    "submit": lambda: flow.submit(sum_of_squares, Job(10)),
    "delay on commit": transaction.atomic(lambda: transaction.on_commit(CALLS["delay"])),
    "submit in a transaction": transaction.atomic(lambda: CALLS["submit"]()),
}
urlpatterns = [path("<name>", lambda request, name: HttpResponse(seconds_for(CALLS[name])))]
client = Client()
