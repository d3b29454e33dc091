import re
import subprocess
import sys

import httpx
import yaml

from tests.support.process import REPOSITORY, Process, clean_environment


def test_the_compose_service_prints_a_link_that_works(postgres_url, private_redis, tmp_path):
    services = yaml.safe_load((REPOSITORY / "docker-compose.yml").read_text(encoding="utf-8"))["services"]
    env = {**clean_environment(), "DATABASE_URL": postgres_url, "REDIS_URL": private_redis.url}
    place = {"env": env, "cwd": REPOSITORY / "examples/flask_app"}
    here = {"0.0.0.0": "127.0.0.1", "8765": "0"}
    subprocess.run([sys.executable, "-m", *services["migrate"]["command"]], check=True, **place)
    command = [here.get(word, word) for word in services["dashboard"]["command"]]
    server = Process([sys.executable, "-m", *command], tmp_path / "log", **place)
    try:
        server.wait_until_ready(lambda: "token=" in server.log())
        link = re.search(r"http://\S+", server.log())[0]
        assert "No runs yet" in httpx.get(link, follow_redirects=True, trust_env=False).text
    finally:
        server.kill()
