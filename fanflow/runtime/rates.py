"""Rates and `RetryAfter` holds, kept in Redis as a log of recent starts for each key of a limit."""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from fanflow.graph.limit import Limit
from fanflow.runtime.board import Board

_MICROSECONDS = 1_000_000
_WITHOUT_REDIS = 1.0
# A handler starts a moment after it is admitted, and one moment may be longer than the next.
_MARGIN_SHARE, _LEAST_MARGIN, _MOST_MARGIN = 0.02, 0.005, 0.1

_CLOCK = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2] + ARGV[1]
"""

# Each node that is refused gets a later turn than the one before, so that they do not all come back at once.
_TAKE = (
    _CLOCK
    + """
local starts, hold, turns = KEYS[1], KEYS[2], KEYS[3]
local wanted, rate, window, node = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local granted, free_at = 0, tonumber(redis.call('GET', hold) or 0)
if free_at <= now then
  if rate == 0 then return {wanted, 0} end
  redis.call('ZREMRANGEBYSCORE', starts, '-inf', now - window)
  granted = math.max(0, math.min(wanted, rate - redis.call('ZCARD', starts)))
  for n = 1, granted do redis.call('ZADD', starts, now, ARGV[6] .. n) end
  redis.call('PEXPIRE', starts, math.ceil(window / 1000) + 5000)
  if granted == wanted then return {granted, 0} end
  free_at = redis.call('ZRANGE', starts, 0, 0, 'WITHSCORES')[2] + window
end
if rate > 0 then
  redis.call('ZREMRANGEBYSCORE', turns, '-inf', now)
  local turn, last = redis.call('ZSCORE', turns, node), redis.call('ZRANGE', turns, -1, -1, 'WITHSCORES')[2]
  free_at = math.max(free_at, tonumber(turn or (last and last + math.ceil(window / rate)) or 0))
  redis.call('ZADD', turns, free_at, node)
  redis.call('PEXPIRE', turns, math.ceil((math.max(free_at, tonumber(last or 0)) - now) / 1000) + 1000)
end
return {granted, free_at - now}
"""
)

_REDATE = _CLOCK + "for n = 1, tonumber(ARGV[3]) do redis.call('ZADD', KEYS[1], 'XX', now, ARGV[2] .. n) end"

_HOLD = (
    _CLOCK
    + """
if now + ARGV[2] > tonumber(redis.call('GET', KEYS[1]) or 0) then
  redis.call('SET', KEYS[1], now + ARGV[2], 'PX', math.ceil(ARGV[2] / 1000) + 1000)
end
"""
)


class Grant(NamedTuple):
    scope: int
    name: str
    count: int  # type: ignore[assignment]
    retry_in: float


class Rates:
    def __init__(self, board: Board, clock_shift: Callable[[], float]) -> None:
        self._board = board
        self._clock_shift = clock_shift

    def take(self, limit: Limit, scope: int, wanted: int, node_id: int) -> Grant:
        name = secrets.token_hex(6) + ":"
        window = limit.per + min(max(limit.per * _MARGIN_SHARE, _LEAST_MARGIN), _MOST_MARGIN)
        keys = [f"{kind}:{scope}" for kind in ("starts", "hold", "turns")]
        answer = self._run(_TAKE, keys, wanted, limit.rate or 0, int(window * _MICROSECONDS), node_id, name)
        if answer is None:
            # With Redis down a rate cannot be known to hold, so nothing starts under one.
            return Grant(scope, name, 0 if limit.rate else wanted, _WITHOUT_REDIS)
        return Grant(scope, name, answer[0], answer[1] / _MICROSECONDS)

    def redate(self, grant: Grant) -> None:
        if grant.count:
            self._run(_REDATE, [f"starts:{grant.scope}"], grant.name, grant.count)

    def hold_back(self, scope: int, seconds: float) -> None:
        self._run(_HOLD, [f"hold:{scope}"], int(seconds * _MICROSECONDS))

    def _run(self, script: str, keys: list[str], *arguments: Any) -> Any:
        return self._board.run(script, keys, int(self._clock_shift() * _MICROSECONDS), *arguments)
