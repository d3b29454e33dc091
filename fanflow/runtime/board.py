"""What fanflow posts in Redis: free places under a cap, how far queues have got, and that a run has ended.

All of it expires and any of it may vanish. The database checks each place that is granted here.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from redis import Redis
from redis.backoff import NoBackoff
from redis.commands.core import Script
from redis.retry import Retry

from fanflow.errors import ConfigurationError
from fanflow.runtime.breaker import SOCKET_TIMEOUT, Breaker

Connect = Callable[[float], Redis]
"""Gives a client with that socket timeout."""

_PLACES_EXPIRY = 3600
_ENDING_EXPIRY = 10
_PROBE_EXPIRY = 60
_LONGEST_WAIT = 0.5
_POLL_WITHOUT_REDIS = 0.1

# A missing counter grants, since the database has the last word.
_TAKE_PLACE = """
local free = redis.call('GET', KEYS[1])
if not free then return 1 end
if tonumber(free) < 1 then return 0 end
redis.call('DECR', KEYS[1])
return 1
"""

_POST = f"""
for n, key in ipairs(KEYS) do
  if n <= #ARGV then
    redis.call('SET', key, ARGV[n], 'EX', {_PLACES_EXPIRY})
  else
    redis.call('XADD', key, 'MAXLEN', 1, '*', 'ended', 1)
    redis.call('EXPIRE', key, {_ENDING_EXPIRY})
  end
end
"""

# A probe proves nothing if a bundle that was ahead of it has since been unpacked behind it.
_LOOK_AT_PROBES = """
local may_send = redis.call('SET', KEYS[2], 1, 'NX', 'EX', ARGV[1])
return {redis.call('GET', KEYS[1]) or 0, may_send and tonumber(redis.call('GET', KEYS[3]) or 0) or -1}
"""
_NOTE_PROBE = """
if tonumber(redis.call('GET', KEYS[3]) or 0) == tonumber(ARGV[3]) then
  redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[1])
end
redis.call('DEL', KEYS[2])
"""
_NOTE_BUNDLE = f"redis.call('INCR', KEYS[3]); redis.call('EXPIRE', KEYS[3], {_PLACES_EXPIRY})"


def connector(url: str, **options: Any) -> Connect:
    def connect(timeout: float) -> Redis:
        try:
            return Redis.from_url(
                url,
                socket_timeout=timeout,
                socket_connect_timeout=SOCKET_TIMEOUT,
                retry=Retry(NoBackoff(), 0),
                max_connections=2**31,
                **options,
            )
        except ValueError:
            raise ConfigurationError(
                "redis_url is not a Redis URL. Write it as redis://:password@host:6379/0."
            ) from None

    return connect


class Board:
    def __init__(self, connect: Connect | None, namespace: str) -> None:
        """Without `connect` there is no Redis: every place is granted, and waiters poll."""
        self._connect = connect
        self._prefix = f"fanflow:{namespace}:"
        self._breaker = Breaker("Redis")
        self._scripts: dict[str, Script] = {}
        self.client = connect(SOCKET_TIMEOUT) if connect else None

    @property
    def chord_prefix(self) -> str:
        return self._prefix + "chord:"

    def attempt(self, call: Callable[[Redis], Any]) -> Any:
        """The call's result, or None if Redis is absent or down."""
        client = self.client
        return None if client is None else self._breaker.attempt(lambda: call(client))

    def run(self, script: str, keys: Iterable[str], *arguments: Any) -> Any:
        def call(client: Redis) -> Any:
            if script not in self._scripts:
                self._scripts[script] = client.register_script(script)
            return self._scripts[script]([self._prefix + key for key in keys], arguments)

        return self.attempt(call)

    def take_place(self, node_id: int) -> bool:
        return bool(self.run(_TAKE_PLACE, [f"places:{node_id}"]) != 0)

    def look_at_probes(self, queue: str) -> tuple[float, int | None]:
        """When the last probe to get through was sent, and a mark for the next if it is to be sent."""
        sent_at, mark = self.run(_LOOK_AT_PROBES, _probe_keys(queue), _PROBE_EXPIRY) or (0, -1)
        return float(sent_at), None if mark < 0 else mark

    def note_probe(self, queue: str, sent_at: float, mark: int) -> None:
        self.run(_NOTE_PROBE, _probe_keys(queue), _PROBE_EXPIRY, sent_at, mark)

    def note_bundle(self, queue: str) -> None:
        self.run(_NOTE_BUNDLE, _probe_keys(queue))

    def post(self, free_places: Mapping[int, int], ended_runs: Sequence[str]) -> None:
        keys = [f"places:{node_id}" for node_id in free_places] + [f"ended:{run_id}" for run_id in ended_runs]
        self.run(_POST, keys, *free_places.values())

    def moments_to_look(self, run_id: str, until: float) -> Iterator[None]:
        """Yield now, whenever the run may have ended, and last at the monotonic time `until`."""
        # A stream, unlike a channel, keeps news that comes between a look and the next wait.
        seen: Any = "0"
        yield
        while (left := until - time.monotonic()) > 0:
            seen = self._wait(run_id, seen, min(left, _LONGEST_WAIT))
            yield

    def close(self) -> None:
        for client in (self.client, self.__dict__.get("_patient_client")):
            if client is not None:
                client.connection_pool.disconnect()

    def _wait(self, run_id: str, seen: Any, seconds: float) -> Any:
        def read(_: Redis) -> Any:
            news = self._patient_client.xread({self._ending(run_id): seen}, block=int(seconds * 1000) + 1)
            return _last_entry_id(news) if news else seen

        newest = self.attempt(read)
        if newest is None:
            time.sleep(min(seconds, _POLL_WITHOUT_REDIS))
        return newest or seen

    def _ending(self, run_id: str) -> str:
        return f"{self._prefix}ended:{run_id}"

    @cached_property
    def _patient_client(self) -> Redis:
        assert self._connect is not None
        return self._connect(_LONGEST_WAIT + 2 * SOCKET_TIMEOUT)


def _probe_keys(queue: str) -> list[str]:
    return [f"probed:{queue}", f"probing:{queue}", f"bundles:{queue}"]


def _last_entry_id(news: Any) -> Any:
    ((_, entries),) = news
    return entries[-1][0]
