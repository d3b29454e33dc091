from django.apps import AppConfig


class DashboardConfig(AppConfig):
    name = "fanflow.dashboard.django"
    label = "fanflow_dashboard"
    verbose_name = "fanflow dashboard"
    default_auto_field = "django.db.models.BigAutoField"
