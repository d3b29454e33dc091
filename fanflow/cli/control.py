"""The commands that steer a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from fanflow.cli.parameters import json_option, run_argument, text
from fanflow.cli.printing import print_json
from fanflow.cli.progress import raise_if_unsuccessful
from fanflow.cli.target import find_run
from fanflow.reports import RunStatus

if TYPE_CHECKING:
    from fanflow import Run


@click.command()
@run_argument
@json_option
def pause(run_id: str, as_json: bool) -> None:
    """Start nothing more of a run; running steps finish."""
    run = find_run(run_id)
    run.pause()
    _report(run, as_json)


@click.command()
@run_argument
@json_option
def resume(run_id: str, as_json: bool) -> None:
    """Let a paused run go on."""
    run = find_run(run_id)
    run.resume()
    _report(run, as_json)


@click.command()
@run_argument
@json_option
def cancel(run_id: str, as_json: bool) -> None:
    """Cancel all that is unfinished in a run."""
    run = find_run(run_id)
    run.cancel()
    _report(run, as_json)


@click.command()
@run_argument
@click.argument("node", required=False, type=text)
@json_option
def retry(run_id: str, node: str | None, as_json: bool) -> None:
    """Reopen what failed in a run, or in one node of it."""
    run = find_run(run_id)
    run.retry(node)
    # A fan-out that hits its limit again has already failed the run anew.
    raise_if_unsuccessful(_report(run, as_json))


def _report(run: Run[Any], as_json: bool) -> RunStatus:
    status = run.status()
    if as_json:
        print_json(status)
    else:
        click.echo(f"Run {status.id} is {status.state}.")
    return status
