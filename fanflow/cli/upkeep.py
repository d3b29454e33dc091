"""The commands that run and maintain an installation."""

from datetime import timedelta

import click

from fanflow.cli.parameters import duration, json_option
from fanflow.cli.printing import print_json
from fanflow.cli.target import Target


@click.command()
@json_option
def migrate(as_json: bool) -> None:
    """Create fanflow's tables, or bring them up to date."""
    Target.current().client(may_create=True).migrate()
    if as_json:
        print_json({"up_to_date": True})
    else:
        click.echo("The schema is up to date.")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("celery_arguments", nargs=-1, type=click.UNPROCESSED)
def worker(celery_arguments: tuple[str, ...]) -> None:
    """Start a Celery worker for the application.

    The arguments go to `celery worker`, such as: --concurrency 8 --queues io
    """
    Target.current().app().work(list(celery_arguments))


@click.command()
@click.option("--older-than", type=duration, metavar="DURATION", required=True, help="Such as 12h or 30d.")
@json_option
def purge(older_than: timedelta, as_json: bool) -> None:
    """Delete runs that finished longer ago than a duration."""
    count = Target.current().client().purge(older_than=older_than)
    if as_json:
        print_json({"purged": count})
    else:
        click.echo(f"Deleted {count} finished {'run' if count == 1 else 'runs'}.")
