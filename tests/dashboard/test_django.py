import json
import subprocess
import sys

from tests.support.process import REPOSITORY


def test_django_needs_staff_with_one_permission_to_look_and_another_to_act(tmp_path):
    command = [sys.executable, "-m", "tests.dashboard.django_site", tmp_path / "site.db"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The page, a POST with no CSRF token, a POST with one, and the run's state after them.
    assert json.loads(done.stdout) == {
        "anonymous": [302, 403, 302, "running"],
        "not staff": [403, 403, 403, "running"],
        "staff": [403, 403, 403, "running"],
        "viewer": [200, 403, 403, "running"],
        "operator": [200, 403, 303, "paused"],
    }
