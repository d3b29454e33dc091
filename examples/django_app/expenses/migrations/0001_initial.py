# ruff: noqa: RUF012

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Claim",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("lines", models.TextField()),
                ("run_id", models.CharField(max_length=64)),
                ("total", models.DecimalField(decimal_places=2, max_digits=24, null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Rate",
            fields=[
                ("currency", models.CharField(max_length=3, primary_key=True, serialize=False)),
                ("euros", models.DecimalField(decimal_places=6, max_digits=12)),
            ],
        ),
    ]
