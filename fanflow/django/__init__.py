"""fanflow as a Django app. Add `fanflow.django` to `INSTALLED_APPS`, and import `flow` from here."""

from typing import cast

from fanflow.client.flow import Fanflow
from fanflow.django.project import FlowProxy

flow = cast(Fanflow, FlowProxy())
"""The project's `Fanflow`, made from `settings.FANFLOW`."""

__all__ = ["flow"]
