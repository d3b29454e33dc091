from contextlib import suppress

from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from expenses.forms import ClaimForm, RateForm
from expenses.models import Claim, Rate
from expenses.workflows import total_claim
from fanflow import InvalidState
from fanflow.django import flow


def submit(request: HttpRequest) -> HttpResponse:
    form = ClaimForm(request.POST if request.method == "POST" else None)
    if not form.is_valid():
        return render(request, "expenses/submit.html", {"form": form}, status=400 if form.is_bound else 200)
    with transaction.atomic():  # The claim and its run commit together.
        claim = Claim.objects.create(lines=form.cleaned_data["lines"])
        claim.run_id = flow.submit(total_claim, claim.pk).id
        claim.save()
    return redirect("progress", claim.pk)


def progress(request: HttpRequest, claim_id: int) -> HttpResponse:
    claim = get_object_or_404(Claim, pk=claim_id)
    run = flow.run(claim.run_id)
    status = run.status()
    claim.refresh_from_db()  # The run may have ended since the claim was read.
    page = {"claim": claim, "status": status, "lines": run.progress("convert"), "form": RateForm()}
    return render(request, "expenses/progress.html", page)


@require_POST
def retry(request: HttpRequest, claim_id: int) -> HttpResponse:
    claim, form = get_object_or_404(Claim, pk=claim_id), RateForm(request.POST)
    if not form.is_valid():
        return HttpResponseBadRequest("Give a currency such as USD, and what one of it is worth in euros.")
    Rate(**form.cleaned_data).save()
    with suppress(InvalidState):  # The button was pressed twice.
        flow.run(claim.run_id).retry()
    return redirect("progress", claim.pk)
