"""Run a command with a PostgreSQL, a Redis, a MariaDB and a RabbitMQ that the tests can log in to.

Where the default address has none, a private server lasts as long as the command, so the machine's own
servers and their logins are never altered.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

from tests.support import servers

SERVERS = (
    ("FANFLOW_TEST_POSTGRES", servers.DEFAULT_POSTGRES, servers.postgres_answers, servers.PrivatePostgres),
    ("FANFLOW_TEST_REDIS", servers.DEFAULT_REDIS, servers.redis_answers, servers.PrivateRedis),
    ("FANFLOW_TEST_MYSQL", servers.DEFAULT_MYSQL, servers.mysql_answers, servers.PrivateMariaDB),
    ("FANFLOW_TEST_RABBITMQ", servers.DEFAULT_RABBITMQ, servers.rabbitmq_answers, servers.PrivateRabbitMQ),
)


def main(command: list[str]) -> int:
    environment = dict(os.environ)
    with ExitStack() as stack:
        for variable, default_url, answers, private_server in SERVERS:
            if variable not in environment and not answers(default_url):
                environment[variable] = stack.enter_context(private_server()).url
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
