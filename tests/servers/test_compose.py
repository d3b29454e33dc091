"""The commands of docker-compose.yml and the Dockerfile, run without containers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from tests.support.process import REPOSITORY, Process, clean_environment
from tests.support.servers import free_port
from tests.support.waiting import wait_until

PROGRAMS = Path(sys.executable).parent
SERVICES = yaml.safe_load((REPOSITORY / "docker-compose.yml").read_text(encoding="utf-8"))["services"]
WEB_COMMAND = json.loads(re.search(r"^CMD (.*)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)[1])


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


def test_the_services_become_healthy_and_complete_a_run(postgres_url, private_redis, tmp_path, stack):
    address = f"127.0.0.1:{free_port()}"
    servers = {"DATABASE_URL": postgres_url, "REDIS_URL": private_redis.url}
    assert servers.keys() == SERVICES["web"]["environment"].keys()
    env = {**clean_environment(), **servers, "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    place = {"env": env, "cwd": REPOSITORY / "examples/flask_app"}

    def here(command):
        return [re.sub(r"[\d.]+:8000", address, word).replace("$$", "$") for word in command]

    def is_healthy(service):
        form, *words = SERVICES[service]["healthcheck"]["test"]
        command = here(["sh", "-c", *words] if form == "CMD-SHELL" else words)
        return subprocess.run(command, capture_output=True, **place).returncode == 0

    subprocess.run(SERVICES["migrate"]["command"], check=True, **place)
    assert not is_healthy("web")
    for name in ("worker", "web"):
        stack.callback(
            Process(here(SERVICES[name].get("command", WEB_COMMAND)), tmp_path / name, **place).kill
        )
    wait_until(lambda: is_healthy("web") and is_healthy("worker"), "the health checks", timeout=90)

    answer = httpx.post(f"http://{address}/", data={"lines": "12.50 EUR"}, trust_env=False, timeout=30)
    page = f"http://{address}{answer.headers['location']}"
    wait_until(lambda: "completed" in httpx.get(page, trust_env=False, timeout=30).text, "the run")
    subprocess.run(["flask", "--app", "expenses", "fanflow", "doctor"], check=True, **place)
