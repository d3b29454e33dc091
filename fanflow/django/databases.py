"""From an entry of `DATABASES` to what fanflow's own connections need."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.db import connections
from sqlalchemy import URL

from fanflow.client.embedded import sqlite_url
from fanflow.errors import ConfigurationError

# These options are for Django or its driver object. The others are libpq's.
_NOT_FOR_LIBPQ = frozenset(
    [
        "assume_role",
        "client_encoding",
        "context",
        "cursor_factory",
        "isolation_level",
        "pool",
        "prepare_threshold",
        "server_side_binding",
    ]
)
_FOR_PYMYSQL = ("ssl", "read_default_file", "read_default_group", "connect_timeout", "unix_socket")


def url_of(alias: str) -> URL:
    """Where Django's connection goes."""
    vendor, entry = connections[alias].vendor, connections[alias].settings_dict
    if vendor == "sqlite":
        return sqlite_url(entry["NAME"])
    host, query = entry["HOST"] or None, {}
    if vendor == "postgresql":
        options = entry["OPTIONS"]
        query = {
            name: str(options[name]) for name in options.keys() - _NOT_FOR_LIBPQ if options[name] is not None
        }
        if role := options.get("assume_role"):
            query["options"] = f"{query.get('options', '')} -c role=" + role.replace(" ", r"\ ")
    if host and host.startswith("/"):
        query["host" if vendor == "postgresql" else "unix_socket"], host = host, None
    port = str(entry["PORT"] or "").strip()
    if vendor == "postgresql" and host and "," in host:
        # Servers to try in turn. One port stands for all of them.
        ports = port if "," in port else ",".join([port] * len(host.split(",")))
        query |= {"host": host, "port": ports} if port else {"host": host}
        host, port = None, ""
    if port and not port.isdecimal():
        raise ConfigurationError(f'DATABASES[{alias!r}]["PORT"] must be a number, not {port!r}.')
    user, password, name = (entry[key] or None for key in ("USER", "PASSWORD", "NAME"))
    return URL.create(vendor, user, password, host, int(port) if port else None, name, query)


def keywords_for(alias: str) -> dict[str, Any]:
    """`Fanflow`'s keywords for keeping runs in that database, or beside it if it is SQLite."""
    connection: Any = connections[alias]
    entry = connection.settings_dict
    if connection.vendor == "sqlite":
        # In one file, a request's transaction would stop every worker from recording anything.
        file = Path(_scratch().name, "test.sqlite3") if connection.is_in_memory_db() else Path(entry["NAME"])
        return {"database_url": sqlite_url(file.with_name(f"{file.stem}.fanflow{file.suffix}"))}
    if connection.vendor == "postgresql":
        return {"database_url": url_of(alias)}
    if connection.vendor == "mysql":
        arguments = {name: entry["OPTIONS"][name] for name in _FOR_PYMYSQL if name in entry["OPTIONS"]}
        return {"database_url": url_of(alias), "engine_options": {"connect_args": arguments}}
    raise ConfigurationError(
        f"fanflow cannot keep runs in DATABASES[{alias!r}], whose engine is {entry['ENGINE']}. "
        'Set FANFLOW["database_url"] to a PostgreSQL, MySQL or SQLite database.'
    )


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="fanflow-", ignore_cleanup_errors=True)
