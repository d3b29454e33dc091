"""Local stand-ins for the services that the billing and the document examples call.

python examples/stand_ins.py
"""

import json
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]


class Refusal(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


@dataclass
class Services:
    """Each method is a POST to the path of its name."""

    customer_count: int = 200_000
    tenant_count: int = 20
    declined_one_in: int | None = 200
    charges_per_second: int = 100
    pages_per_second: int = 20
    charges: dict[str, Json] = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    too_fast: int = 0
    _recent: defaultdict[str, deque[float]] = field(default_factory=lambda: defaultdict(deque))

    def customers(self, request: Json) -> list[Json]:
        numbers = range(self.customer_count)[request["start"] :][:1_000]
        return [{"id": n, "tenant": f"tenant-{n % self.tenant_count}", "cents": 500 + n % 7} for n in numbers]

    def charge(self, request: Json) -> Json:
        self._pace(request["tenant"], self.charges_per_second)
        if self.declined_one_in and request["id"] % self.declined_one_in == 0:
            raise Refusal(402)
        return self.charges.setdefault(request["key"], {"cents": request["cents"]})

    def accept_all_cards(self, request: Json) -> None:
        self.declined_one_in = None

    def summarise(self, request: Json) -> str:
        """The model keeps a page's first sentence."""
        self._pace("model", self.pages_per_second)
        return str(request["text"]).partition(".")[0].strip() + "."

    def mail(self, request: Json) -> None:
        self.messages.append(request)
        print(json.dumps(request), flush=True)

    def _pace(self, caller: str, per_second: int) -> None:
        recent, now = self._recent[caller], time.monotonic()
        while recent and recent[0] <= now - 1:
            recent.popleft()
        if len(recent) >= per_second:
            self.too_fast += 1
            raise Refusal(429)
        recent.append(now)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, services: Services, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        names = ("customers", "charge", "accept_all_cards", "summarise", "mail")
        self.routes = {f"/{name}": getattr(services, name) for name in names}


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            if self.path not in self.server.routes:
                raise Refusal(404)
            with self.server.lock:
                status, body = 200, json.dumps(self.server.routes[self.path](request)).encode()
        except Refusal as refusal:
            status, body = refusal.status, b""
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


if __name__ == "__main__":
    with Server(Services(), 8099) as server:
        print(f"Serving on {server.url}. Mail is printed here.", flush=True)
        server.serve_forever()
