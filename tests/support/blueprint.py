"""One description from which a test and its worker processes build the same application."""

import importlib
import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Self

from celery import Celery

import fanflow

_VARIABLE = "CLUSTER_BLUEPRINT"


@dataclass(frozen=True)
class Blueprint:
    modules: list[str]
    celery_settings: dict[str, Any]
    keywords: dict[str, Any]

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def build(self) -> tuple[Celery, "fanflow.Fanflow"]:
        app = Celery("cluster", set_as_current=False)
        app.conf.update(self.celery_settings)
        flow = fanflow.Fanflow(app, include=self.modules, **self.keywords)
        for module in map(importlib.import_module, self.modules):
            if configure := getattr(module, "configure_cluster", None):
                configure(app, flow)
        return app, flow
