import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.command import run_program
from tests.support.process import REPOSITORY

INDEX = "examples/stdlib_index.py:index"


def index(root):
    return run_program("run", INDEX, json.dumps({"root": str(root)}))


def test_the_index_counts_what_parses_and_reports_what_does_not(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/cart.py").write_text("import os.path\nclass Cart:\n    async def pay(self): ...\n")
    (tmp_path / "latin.py").write_bytes(b"# coding: latin-1\nfrom os import sep  # \xe9\n")
    (tmp_path / "old.py").write_text("print 'hello'\n")
    (tmp_path / "binary.py").write_bytes(b"\x00\xff")
    (tmp_path / "dangling.py").symlink_to("nowhere")

    report = json.loads(index(tmp_path).stdout)

    assert (report["modules"], report["lines"], report["classes"], report["functions"]) == (5, 5, 1, 1)
    assert report["most_imported"] == {"os": 2}
    assert list(report["unparsed"]) == ["binary.py", "dangling.py", "old.py"]


def test_the_index_of_a_missing_directory_fails_and_says_so(tmp_path):
    done = index(tmp_path / "absent")
    assert done.returncode == 1
    assert "absent is not a directory" in done.stderr


def test_the_command_lines_manual_example_indexes_the_standard_library(tmp_path):
    manual = (REPOSITORY / "docs/cli.md").read_text(encoding="utf-8")
    script = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env={**os.environ, "PATH": path}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "index.json").read_text(encoding="utf-8"))
    assert report["modules"] > len(list(Path(sysconfig.get_path("stdlib")).glob("*.py"))) > 100
    assert "completed" in done.stdout
