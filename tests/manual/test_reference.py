"""docs/api.md says what the source says."""

import pytest

from tests.manual import reference


@pytest.fixture(scope="module")
def package():
    return reference.load()


def test_the_reference_is_up_to_date(package):
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written == reference.render(package), "run: python -m tests.manual.reference"


def test_every_exported_name_is_described(package):
    described = {
        f"{path}.{name}"
        for _, _, path, things in reference.sections(package)
        for name, thing in things.items()
        if thing.docstring or (thing.is_class and reference.is_named_like(thing, "Enum$"))
    }
    modules = [package.modules_collection[path] for _, _, path, _ in reference.SECTIONS]
    exported = {f"{module.path}.{name}" for module in modules for name in module.exports or ()}
    assert exported - described == {f"fanflow.{name}" for name in reference.IN_INTRODUCTION}


def test_no_row_lacks_its_meaning(package):
    bare = [line for line in reference.render(package).splitlines() if line.endswith("|  |")]
    assert not bare, "give each a docstring, or list it in reference.INTERNAL"
