"""The `fanflow_env` fixture. pytest loads this in every project, so it imports the engine only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fanflow.testing import Environment


@pytest.fixture
def fanflow_env() -> Iterator["Environment"]:
    from fanflow.testing import Environment

    with Environment() as environment:
        yield environment
