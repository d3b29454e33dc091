import types

import pytest

from fanflow.errors import BuildError, ConfigurationError, UnknownStep
from fanflow.graph.registry import Registry
from fanflow.graph.step import step
from fanflow.graph.workflow import workflow

made_before_its_steps = Registry([__name__])


@step(aliases=["former"], version=2)
def count() -> int:
    return 1


@workflow
def counting():
    return count.do()


def test_a_module_may_include_itself_before_its_steps_exist():
    assert made_before_its_steps.find("former", 2) is count
    assert made_before_its_steps.find("count", 1) is None
    assert made_before_its_steps.step_keys() == [("count", 2), ("former", 2)]
    assert made_before_its_steps.workflows() == [counting]


def test_a_miss_scans_again():
    module = types.ModuleType("growing")
    registry = Registry([module])
    assert registry.find("count", 2) is None
    module.count = count
    assert registry.find("count", 2) is count
    module.counting = counting
    assert registry.find_workflow("counting") is counting


def test_scanning_does_not_wake_lazy_proxies():
    class Proxy:
        @property
        def __class__(self):
            raise RuntimeError("outside a request")

    module = types.ModuleType("web")
    module.request, module.count = Proxy(), count
    assert Registry([module]).find("count", 2) is count


def test_a_module_is_imported_on_first_use():
    registry = Registry(["no_such_module"])
    with pytest.raises(ConfigurationError, match="no_such_module"):
        registry.load()


@pytest.mark.parametrize("name", ["count", "former"])
def test_two_steps_cannot_share_a_name_and_version(name):
    with pytest.raises(BuildError, match=f"two steps are named '{name}'"):
        Registry([count, step(lambda: 2, name=name, version=2)])
    assert len(Registry([count, count, step(lambda: 2, name=name)]).step_keys()) == 3


def test_two_workflows_cannot_share_a_name():
    with pytest.raises(BuildError, match="two workflows"):
        Registry([counting, workflow(lambda: None, name="counting")])


def test_a_plain_function_cannot_be_included():
    with pytest.raises(BuildError, match="@step"):
        Registry([count.function])


def test_requiring_a_step_says_what_is_registered_instead():
    with pytest.raises(UnknownStep, match="include="):
        Registry([counting]).require(count)
    with pytest.raises(UnknownStep, match="only at version 2"):
        Registry([count]).require(step(count.function, version=3))
    with pytest.raises(UnknownStep, match="would never run"):
        Registry([count]).require(step(lambda: 2, name="count", version=2))
