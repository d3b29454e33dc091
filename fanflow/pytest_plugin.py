"""The `fanflow_env` fixture. pytest loads this in every project, so it imports the engine only on use."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fanflow.testing import Environment


@pytest.fixture
def fanflow_env() -> Iterator["Environment"]:
    """In a Django project it also takes the place of `fanflow.django.flow`."""
    from fanflow.testing import Environment

    django_apps = getattr(sys.modules.get("django.apps"), "apps", None)
    if django_apps and django_apps.ready and django_apps.is_installed("fanflow.django"):
        from fanflow.django.testing import environment as in_django

        opened = in_django()
    else:
        opened = Environment()  # type: ignore[assignment]
    with opened as environment:
        yield environment
