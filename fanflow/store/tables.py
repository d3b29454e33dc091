"""The schema. Times are seconds since 1970 on the database's clock; payloads are JSON text."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    text,
)
from sqlalchemy.types import TypeEngine

metadata = MetaData()

NAME = String(255)
WORD = String(16)
# Ids sort by their bytes, whatever the database's language.
RUN_ID = String(36).with_variant(String(36, collation="C"), "postgresql")
PAYLOAD = Text()


def _key(name: str, kind: TypeEngine[Any]) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: TypeEngine[Any]) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _index_where_set(name: str, column: str, *columns: str, unique: bool = False) -> Index:
    is_set = text(f"{column} IS NOT NULL")
    return Index(name, *columns, unique=unique, postgresql_where=is_set, sqlite_where=is_set)


runs = Table(
    "fanflow_runs",
    metadata,
    _key("id", RUN_ID),
    _required("namespace", NAME),
    _required("workflow", NAME),
    _required("graph_format", Integer()),
    Column("once", String(64), comment="A hash of namespace, workflow and key."),
    Column("key", PAYLOAD),
    _required("tags", PAYLOAD),
    _required("input", PAYLOAD),
    _required("result", PAYLOAD),
    _required("max_items", BigInteger()),
    Column("output_bytes", BigInteger()),
    _required("retention", Double()),
    Column("deadline", Double()),
    _required("state", WORD),
    _required("unfinished_nodes", Integer()),
    _required("lacks_result", Boolean()),
    _required("retries", Integer()),
    Column("failed_node", NAME),
    Column("error", PAYLOAD),
    Column("error_kind", WORD),
    _required("created_at", Double()),
    Column("deadline_at", Double()),
    Column("finished_at", Double()),
    Column("due_at", Double(), comment="Its deadline, or once finished the end of its retention."),
    _index_where_set("fanflow_runs_once", "once", "once", unique=True),
    _index_where_set("fanflow_runs_due", "due_at", "namespace", "due_at"),
    Index("fanflow_runs_by_state", "namespace", "state", "id"),
    Index("fanflow_runs_by_workflow", "namespace", "workflow", "state", "id"),
)

tags = Table(
    "fanflow_tags",
    metadata,
    _key("run_id", RUN_ID),
    _key("tag", NAME),
    Index("fanflow_tags_by_tag", "tag", "run_id"),
)

nodes = Table(
    "fanflow_nodes",
    metadata,
    _key("id", BigInteger()),
    _required("run_id", RUN_ID),
    _required("namespace", NAME),
    _required("position", Integer()),
    _required("name", NAME),
    _required("step", NAME),
    _required("version", Integer()),
    _required("queue", NAME),
    Column("priority", Integer()),
    Column("timeout", Double()),
    _required("max_reclaims", Integer()),
    _required("is_action", Boolean()),
    _required("fan_out", Boolean()),
    Column("max_parallel", BigInteger()),
    _required("drains", Boolean()),
    _required("cancels_branch", Boolean()),
    _required("in_result", Boolean()),
    _required("successors", PAYLOAD),
    Column("source", PAYLOAD, comment="A reference to a fan-out's list."),
    _required("inputs", PAYLOAD),
    _required("phase", WORD),
    _required("blockers", Integer()),
    Column("total", Integer()),
    _required("unclaimed", PAYLOAD),
    _required("suspects", PAYLOAD),
    _required("leases", Integer()),
    _required("retrying", Integer()),
    _required("completed", Integer()),
    _required("discarded", Integer()),
    _required("queued_lanes", Integer()),
    _required("output_size", BigInteger()),
    Column("stop_index", Integer()),
    Column("error", PAYLOAD),
    Column("error_kind", WORD),
    Column("started_at", Double()),
    Column("finished_at", Double()),
    Column("retry_at", Double()),
    Column("due_at", Double()),
    Column("woken_at", Double()),
    Index("fanflow_nodes_of_run", "run_id", "position", unique=True),
    _index_where_set("fanflow_nodes_due", "due_at", "namespace", "due_at"),
    _index_where_set("fanflow_nodes_woken", "woken_at", "namespace", "woken_at"),
)

# Only a failure changes an indexed column, which keeps the recording of a success cheap.
items = Table(
    "fanflow_items",
    metadata,
    _key("node_id", BigInteger()),
    _key("position", Integer()),
    Column("attempts", Integer(), nullable=False, server_default="0"),
    Column("failures", Integer(), nullable=False, server_default="0"),
    Column("reclaims", Integer(), nullable=False, server_default="0"),
    Column("state", WORD, nullable=False, server_default="pending"),
    Column("started_at", Double()),
    Column("finished_at", Double()),
    Column("retry_at", Double()),
    Column("input", PAYLOAD),
    Column("output", PAYLOAD),
    Column("error", PAYLOAD),
    Column("error_kind", WORD),
    Column("error_type", PAYLOAD),
    Column("traceback", PAYLOAD),
    _index_where_set("fanflow_items_retrying", "retry_at", "node_id", "retry_at", "position"),
    _index_where_set("fanflow_items_failed", "error_kind", "node_id", "position"),
)

outputs = Table(
    "fanflow_outputs",
    metadata,
    _key("node_id", BigInteger()),
    _required("output", PAYLOAD),
)

# It has a row per busy worker slot at most, so the sweep needs no index on `expires_at`.
leases = Table(
    "fanflow_leases",
    metadata,
    _key("id", BigInteger()),
    _required("node_id", BigInteger()),
    _required("holder", NAME),
    _required("sequence", BigInteger()),
    _required("start", Integer()),
    _required("stop", Integer()),
    _required("alone", Boolean()),
    _required("started_at", Double()),
    _required("expires_at", Double()),
    Index("fanflow_leases_of_node", "node_id"),
)
