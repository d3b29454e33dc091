"""Django keeps permissions on models, so here is one with no table."""

from typing import ClassVar

from django.db import models


class _NoRows(models.Manager["Run"]):
    """Keeps `dumpdata` from looking for the table."""

    def get_queryset(self) -> models.QuerySet["Run"]:
        return super().get_queryset().none()


class Run(models.Model):
    objects: ClassVar[_NoRows] = _NoRows()

    class Meta:
        managed = False
        default_permissions = ("view",)
        permissions = (("control_run", "Can pause, resume, cancel, retry and signal runs"),)
