"""Finding the Redis that an application means, and standing in for a broker that it lacks."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fanflow.errors import ConfigurationError
from fanflow.runtime.board import Connect, connector
from fanflow.store.effects import Wake

if TYPE_CHECKING:
    from celery import Celery


def find_redis(app: "Celery | None", redis_url: str | None) -> Connect | None:
    if redis_url is not None:
        return connector(redis_url)
    if app is None:
        return None
    broker_url = app.conf.broker_write_url or app.conf.broker_url
    if not (isinstance(broker_url, str) and re.fullmatch(r"(rediss?|redis\+socket)://[^;]*", broker_url)):
        raise ConfigurationError(
            "fanflow needs Redis, and the Celery broker is not a single Redis server. "
            "Set redis_url= or FANFLOW_REDIS_URL."
        )
    # From kombu's spelling to redis-py's.
    url = re.sub(r"^redis\+socket:", "unix:", broker_url).replace("virtual_host=", "db=")
    url = re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda match: match[1].lower(), url)
    tls = app.conf.broker_use_ssl
    return connector(re.sub(r"^redis:", "rediss:", url), **tls) if isinstance(tls, dict) else connector(url)


def fake_redis() -> Connect:
    import fakeredis

    server = fakeredis.FakeServer()
    return lambda timeout: fakeredis.FakeRedis(server=server)


class NoCourier:
    """For a client with no Celery app. The workers' sweeps find what it would have sent."""

    def send(self, wakes: Sequence[Wake]) -> None:
        pass

    def send_probe(self, queue: str, now: float, mark: int) -> None:
        pass

    def served_queues(self) -> list[str] | None:
        return []

    def is_empty(self, queue: str) -> bool:
        return False

    def close(self) -> None:
        pass
