"""The package works away from the checkout. Its dependencies are this environment's, to spare a download."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.process import REPOSITORY

NOT_RUNTIME_DEPENDENCIES = ("dramatiq", "gevent", "hypothesis", "mypy", "psycopg", "pytest", "tests")

JOB = """
import fanflow

@fanflow.step
def origin(number: int) -> str:
    return fanflow.__file__

@fanflow.workflow
def job() -> fanflow.Future[list[str]]:
    return origin.for_each([1, 2])
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    # With no --wheel, the wheel is built from the source distribution, which checks both.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return str(next(source.glob("dist/*.whl")))


def git_url(source):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Release"]):
        run("git", *identity, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement_from", [wheel, git_url])
def test_the_installed_package_runs_a_workflow(requirement_from, tmp_path, monkeypatch):
    # Under a git hook these would point the test's own commit at the checkout.
    for variable in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(variable)
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "fanflow", source / "fanflow", ignore=shutil.ignore_patterns("__pycache__"))
    for pattern in ("pyproject.toml", "README.md", ".gitignore", "LICENSE*"):
        for path in REPOSITORY.glob(pattern):
            shutil.copy(path, source)

    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement_from(source))
    for name in NOT_RUNTIME_DEPENDENCIES:
        (site / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    (tmp_path / "job.py").write_text(JOB)

    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = run(site / "bin/fanflow", "run", "job.py:job", cwd=tmp_path, env=environment)

    assert json.loads(printed) == [str(site / "fanflow/__init__.py")] * 2
    assert (site / "fanflow/py.typed").exists()
