"""Charge 200,000 customers through an API with a rate limit per tenant, tolerating 1% of failures.

python examples/stand_ins.py &
fanflow --database runs.db run examples/billing.py:bill '{"month": "2030-01"}' --key 2030-01

The stand-in prints the summary, with the run's id. Once the declined cards have been put right, reopen
them, and repeat the command above to work on them:

curl -X POST http://127.0.0.1:8099/accept_all_cards
fanflow --database runs.db rerun-failed RUN charge
"""

from collections.abc import Iterable, Iterator
from functools import cache

import httpx
from pydantic import BaseModel

from fanflow import Future, Limit, Outcome, Permanent, RetryAfter, context, step, workflow


class Billing(BaseModel):
    month: str
    api: str = "http://127.0.0.1:8099"


class Customer(BaseModel):
    id: int
    tenant: str
    cents: int


payments = Limit("payments", rate=100, key=lambda customer: customer.tenant)


@cache
def client(api: str) -> httpx.Client:
    """Made on first use, so that each worker process has connections of its own."""
    return httpx.Client(base_url=api, trust_env=False)


@step
def customers(billing: Billing) -> Iterator[Customer]:
    start = 0
    while page := client(billing.api).post("/customers", json={"start": start}).raise_for_status().json():
        yield from map(Customer.model_validate, page)
        start += len(page)


@step(limit=payments, max_attempts=5, timeout=30)
def charge(customer: Customer, billing: Billing) -> int:
    # With this key not even a second run for the month charges anyone twice.
    payment = {**customer.model_dump(), "key": f"{billing.month}/{customer.id}"}
    response = client(billing.api).post("/charge", json=payment)
    if response.status_code == 429:
        raise RetryAfter(float(response.headers["Retry-After"]))
    if response.status_code == 402:
        raise Permanent("the card was declined")
    return int(response.raise_for_status().json()["cents"])


@step
def takings(charges: Iterable[Outcome[int]]) -> int:
    return sum(outcome.unwrap() for outcome in charges if outcome.ok)


@step
def send_summary(billing: Billing) -> None:
    # It asks the run, because a future as an input would skip this step when the charges fail.
    run = context().run
    progress = run.progress("charge")
    summary = {"run": run.id, "month": billing.month, "state": run.status().state}
    counts = {"charged": progress.completed, "failed": progress.discarded, "customers": progress.total}
    client(billing.api).post("/mail", json=summary | counts).raise_for_status()


@workflow
def bill(billing: Billing) -> Future[int]:
    send_summary.at_end(billing)
    return takings.do(charge.try_each(customers.do(billing), billing, max_failure_ratio=0.01))
