"""With no variables set it runs on SQLite, with the worker inside the development server."""

import os
import secrets
from pathlib import Path

from sqlalchemy import make_url

BASE_DIR = Path(__file__).resolve().parent.parent

CELERY_BROKER_URL = os.environ.get("REDIS_URL")
FANFLOW = {"embedded": not CELERY_BROKER_URL}

DEBUG = not CELERY_BROKER_URL
# Nothing here is signed, so a key need not outlast its process.
SECRET_KEY = os.environ.get("SECRET_KEY") or secrets.token_urlsafe()
ALLOWED_HOSTS = os.environ.get("ALLOWED_HOSTS", "localhost,127.0.0.1").split(",")

INSTALLED_APPS = ["fanflow.django", "expenses"]
MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
ROOT_URLCONF = "expenses.urls"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db.sqlite3"}}
if "DATABASE_URL" in os.environ:
    url = make_url(os.environ["DATABASE_URL"])
    DATABASES["default"] = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password,
        "HOST": url.host,
        "PORT": url.port,
        "CONN_MAX_AGE": 60,
        "CONN_HEALTH_CHECKS": True,
    }
