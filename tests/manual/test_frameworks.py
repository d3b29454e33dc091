"""The Django and Flask pages: their files are written out, and their commands and tests are run."""

import subprocess
import sys

import pytest

from tests.manual.test_quickstart import blocks, run
from tests.support.process import clean_environment

MANAGE = "import sys\nfrom django.core.management import execute_from_command_line as main\nmain(sys.argv)\n"
DATABASES = 'DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}\n'


@pytest.mark.parametrize("page", ["django", "flask"])
def test_the_page_works_as_written(page, tmp_path, monkeypatch):
    for code in blocks(f"docs/{page}.md", "python"):
        file = tmp_path / code.split()[1]
        file.parent.mkdir(exist_ok=True)
        file.write_text(code + DATABASES * (file.name == "settings.py"))
    if page == "django":
        (tmp_path / "manage.py").write_text(MANAGE)
        monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    migrate, _, runs = (line.partition("#")[0] for line in blocks(f"docs/{page}.md", "sh")[0].splitlines())
    run(migrate, tmp_path)
    run(runs, tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "test_shop.py"]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
