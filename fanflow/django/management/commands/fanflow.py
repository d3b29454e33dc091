"""`manage.py fanflow`: the `fanflow` commands, on the project's flow."""

import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from fanflow.cli import group_for
from fanflow.django.project import project


class Command(BaseCommand):
    help = "Start, inspect and control fanflow's runs."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has acted on these two already.
        djangos = ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        group_for(project.flow).main(djangos.parse_known_args(argv[2:])[1], "manage.py fanflow")

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def handle(self, *arguments: str, **options: Any) -> None:
        """Reached through `call_command`, whose caller expects an exception and not an exit."""
        output, errors = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        try:
            with redirect_stdout(output), redirect_stderr(errors):
                code = group_for(project.flow).main(arguments, "manage.py fanflow", standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from error
        if code:
            raise CommandError(f"fanflow {arguments[0]} ended with exit code {code}.", returncode=code)
