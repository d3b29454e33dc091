"""Short ways to write documents in tests."""

from fanflow.documents import Documents
from tests.documents.conformance import act, ending_of, look, put


def var(path):
    return {"var": path}


def task(id, function, input=None, **keys):
    return {"id": id, "name": id, "function": {"name": function, "input": input or {}}, **keys}


def assign(id, path, logic, mapping=None, **keys):
    return task(id, "map", {"mappings": [{"path": path, "logic": logic, **(mapping or {})}]}, **keys)


def each(over="data.items", limit=1, **keys):
    paths = {"collect": "temp_data.result", "into": "data.results"}
    return {"over": var(over), "as": "item", "max_concurrency": limit, **paths, **keys}


def document(*tasks, id="flow", **keys):
    return {"id": id, "name": id, "tasks": list(tasks), **keys}


def finish(env, documents, input=None, handlers=(put, act, look), **options):
    """The final message, or the partial one of a run that failed."""
    name = f"documents-{len(env.flow.runs())}"
    return ending_of(env.run(Documents(documents, handlers=handlers, name=name, **options), input or {}))[1]


def codes(message):
    return [error["code"] for error in message.errors]


def trail(message, *keys):
    return [tuple(entry.get(key) for key in ("task_id", *keys)) for entry in message.audit_trail]
