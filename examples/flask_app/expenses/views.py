import re
from contextlib import suppress
from decimal import Decimal

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from expenses.models import Claim, Rate, db
from expenses.workflows import total_claim
from fanflow import InvalidState
from fanflow.flask import FanflowExtension

LINES = re.compile(r"(\s*[0-9]{1,9}(\.[0-9]{1,2})? [A-Z]{3}(\r?\n|\Z))+")
RATE = re.compile(r"[A-Z]{3} [0-9]{1,6}(\.[0-9]{1,6})?")

flow = FanflowExtension()
pages = Blueprint("pages", __name__)


@pages.before_request
def refuse_forms_from_other_sites() -> None:
    if request.method == "POST" and request.headers.get("Sec-Fetch-Site") not in (None, "same-origin"):
        abort(403)


@pages.route("/", methods=["GET", "POST"])
def submit() -> ResponseReturnValue:
    if request.method != "POST":
        return render_template("submit.html", lines="12.50 EUR\n40 USD\n7.20 EUR")
    if not LINES.fullmatch(lines := request.form["lines"].strip()):
        error = "Write one expense on each line, such as 12.50 EUR."
        return render_template("submit.html", lines=lines, error=error), 400
    db.session.add(claim := Claim(lines=lines))
    db.session.flush()
    claim.run_id = flow.submit(total_claim, claim.id, connection=db.session).id
    db.session.commit()  # The claim and its run commit together.
    return redirect(url_for(".progress", claim_id=claim.id))


@pages.get("/claims/<int(max=2147483647):claim_id>/")
def progress(claim_id: int) -> ResponseReturnValue:
    claim = db.get_or_404(Claim, claim_id)
    run = flow.run(claim.run_id)
    status = run.status()
    db.session.refresh(claim)  # The run may have ended since the claim was read.
    return render_template("progress.html", claim=claim, status=status, lines=run.progress("convert"))


@pages.post("/claims/<int(max=2147483647):claim_id>/retry/")
def retry(claim_id: int) -> ResponseReturnValue:
    claim = db.get_or_404(Claim, claim_id)
    currency, euros = request.form["currency"], request.form["euros"]
    if not RATE.fullmatch(f"{currency} {euros}"):
        abort(400, "Give a currency such as USD, and what one of it is worth in euros.")
    db.session.merge(Rate(currency=currency, euros=Decimal(euros)))
    db.session.commit()
    with suppress(InvalidState):  # The button was pressed twice.
        flow.run(claim.run_id).retry()
    return redirect(url_for(".progress", claim_id=claim.id))
