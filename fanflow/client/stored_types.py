"""The annotations of stored values, as far as this process has the code. Otherwise they are `Any`."""

from collections.abc import Iterable
from types import NoneType
from typing import Any

from fanflow.graph.annotations import list_of
from fanflow.graph.outcome import outcome_of
from fanflow.graph.references import Reference, type_of
from fanflow.graph.registry import Registry
from fanflow.reports import StepStatus


class StoredTypes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def of_node(self, kind: str, name: str, version: int, whole_fan_out: bool, tolerates: bool) -> Any:
        target = self._find(kind, name, version)
        annotation = Any if target is None else target.output_type
        if whole_fan_out and tolerates:
            return list_of(outcome_of(annotation))
        return list_of(annotation) if whole_fan_out and annotation not in (Any, NoneType) else annotation

    def of_input(self, kind: str, name: str, version: int) -> Any:
        target = self._find(kind, name, version)
        codecs = target.signature.input_codecs if target else ()
        return codecs[0].annotation if codecs else Any

    def of_result(self, reference: Reference | None, nodes: Iterable[StepStatus]) -> Any:
        by_name = {node.node: node for node in nodes}

        def of_named(name: str) -> Any:
            node = by_name[name]
            return self.of_node(node.kind, node.step, node.version, node.items is not None, node.tolerates)

        return Any if reference is None else type_of(reference, of_named)

    def _find(self, kind: str, name: str, version: int) -> Any:
        if kind == "child":
            return self._registry.find_workflow(name)
        return self._registry.find(name, version) if kind == "step" else None
