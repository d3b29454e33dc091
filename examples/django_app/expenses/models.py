from django.db import models


class Rate(models.Model):
    currency = models.CharField(max_length=3, primary_key=True)
    euros = models.DecimalField(max_digits=12, decimal_places=6)


class Claim(models.Model):
    lines = models.TextField()
    run_id = models.CharField(max_length=64)
    total = models.DecimalField(max_digits=24, decimal_places=2, null=True)
