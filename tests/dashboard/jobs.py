"""Workflows for the dashboard's tests."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Secret, SecretStr, field_serializer

from fanflow import Future, Limit, Outcome, Permanent, step, wait_for, workflow
from fanflow.documents import Documents, HandlerError, handler
from tests.support.probe import Probe

MARKUP = "\"'><img src=x onerror=alert(1)><b id=injected>&amp;{{7*7}}"


@dataclass(frozen=True)
class Batch:
    count: int
    bad: tuple[int, ...]
    probe: Probe


@step
def list_orders(count: int) -> list[int]:
    return list(range(1_000_000, 1_000_000 + count))


@step
def charge(order: int, batch: Batch) -> int:
    if order - 1_000_000 in batch.bad and not batch.probe.is_open("mended"):
        raise Permanent("the card has expired" if order % 2 else "the currency is unknown")
    return 1


@step
def settle(outcomes: list[Outcome[int]]) -> int:
    return sum(outcome.ok for outcome in outcomes)


@workflow
def billing(batch: Batch) -> Future[int]:
    return settle.do(charge.try_each(list_orders.do(batch.count), batch))


@workflow
def strict_billing(batch: Batch) -> Future[list[int]]:
    return charge.for_each(list_orders.do(batch.count), batch, max_parallel=1)


@step
def held(number: int, probe: Probe) -> int:
    probe.wait_at(f"item-{number}")
    return number


@step
def repeat(text: str) -> str:
    return text


@workflow
def approval(probe: Probe) -> Future[str]:
    items = held.for_each(range(3), probe, max_parallel=1)
    return repeat.do(wait_for("approve", str), after=items)


@step(queue="gpu", version=3)
def render() -> None: ...


@step(backoff=3600)
def flaky(number: int) -> None:
    raise ConnectionError("the line is busy")


@step(limit=Limit("mail", rate=1, per=3600))
def mail(number: int) -> None: ...


@workflow
def stuck() -> None:
    flaky.for_each(range(2))
    mail.for_each(range(3))
    wait_for("go", bool)


@workflow
def echo(text: str) -> Future[str]:
    return repeat.do(text)


@workflow
def family() -> Future[list[str]]:
    return echo.for_each(["a", "b"], after=echo.do("first", id="eldest"))


@step
def complain(text: str) -> str:
    if text.endswith("!"):
        raise Permanent(text)
    return text


@workflow(name=MARKUP)
def marked_up(text: str) -> None:
    outcomes = complain.try_each([text, f"{text}!"], id=MARKUP)
    complain.do(f"{text}!", after=outcomes, id=f"{MARKUP} too")


@workflow
def signalled(name: str) -> Future[str]:
    return wait_for(name, str)


class Login(BaseModel):
    user: str
    password: SecretStr
    pin: Secret[int]

    @field_serializer("password", when_used="json")
    def _as_an_api_needs_it(self, password: SecretStr) -> str:
        return password.get_secret_value()


LOGIN = Login(user="ada", password="hunter2", pin=987654321)


@step
def log_in(login: Login) -> dict[str, list[Login]]:
    return {"sessions": [login]}


@step
def untyped(anything: Any) -> Any:
    return anything


@workflow
def logins(login: Login) -> Future[list[Outcome[dict[str, list[Login]]]]]:
    untyped.do(log_in.do(login, id="once"))
    return log_in.try_each([login])


@workflow
def grandchild(secret: bool):
    return log_in.do(LOGIN) if secret else repeat.do("plain")


@workflow
def parent(secret: bool):
    return grandchild.do(secret)


@workflow
def grandparent(secret: bool):
    return parent.do(secret)


@handler("inspect")
def inspect_parcel(call, input):
    if call.get("data.broken"):
        raise HandlerError("BROKEN", call.get("data.label"))


depot = Documents(
    {
        "id": "depot",
        "name": "Depot",
        "tasks": [
            {
                "id": "copy_label",
                "name": "Copy",
                "function": {
                    "name": "map",
                    "input": {"mappings": [{"path": "data.copy", "logic": {"var": "data.label"}}]},
                },
            },
            {"id": "check", "name": "Check", "function": {"name": "inspect", "input": {}}},
        ],
    },
    handlers=[inspect_parcel],
)


@workflow
def waiting_family() -> Future[list[str]]:
    return signalled.for_each(["a", "b", "c"], max_parallel=2)
