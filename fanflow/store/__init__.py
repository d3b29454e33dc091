"""The database: tables, transitions and queries. It knows no Celery, Redis or users' functions."""
