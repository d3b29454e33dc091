"""The checks to run before and after a deploy."""

from datetime import timedelta

import click

from fanflow.cli.exits import Exit
from fanflow.cli.parameters import duration, json_option
from fanflow.cli.printing import note, print_json, print_table, printable, stdout_to_stderr
from fanflow.cli.target import Target


@click.command()
@click.option(
    "--timeout", type=duration, default="2s", metavar="DURATION", help="How long workers have to answer (2s)."
)
@json_option
def doctor(timeout: timedelta, as_json: bool) -> None:
    """Check the database, Redis, the broker, the workers and Celery's settings."""
    from fanflow.client.doctor import examine  # Other commands need not wait for its dependencies.

    with stdout_to_stderr():
        findings = examine(Target.current().client(may_create=True), timeout.total_seconds())
    if as_json:
        print_json(findings)
    else:
        print_table(("CHECK", "RESULT", "DETAIL"), ((it.check, it.level, it.message) for it in findings))
    if any(finding.level == "error" for finding in findings):
        raise click.exceptions.Exit(Exit.NOT_READY)


def check_live(as_json: bool) -> None:
    from fanflow.client.live_check import find_obstacles

    with stdout_to_stderr():
        checked, obstacles = find_obstacles(Target.current().app())
    if as_json:
        print_json({"runs": checked, "obstacles": obstacles})
    else:
        for each in obstacles:
            others = f" (and {each.runs - 1:,} more)" if each.runs > 1 else ""
            click.echo(printable(f"{each.node} of run {each.run_id}{others}: {each.message}"))
        note(f"Unfinished runs: {checked:,}. Obstacles: {len(obstacles):,}.")
    if obstacles:
        raise click.exceptions.Exit(Exit.NOT_READY)
