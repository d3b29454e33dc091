"""The dashboard as a WSGI application of its own, open to whoever has its token."""

import hmac
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug import Request, Response
from werkzeug.exceptions import HTTPException

from fanflow.client.flow import Fanflow
from fanflow.dashboard import routes, wsgi
from fanflow.dashboard.exchange import Answer, Visit, redirect
from fanflow.dashboard.rendering import ASSETS, page
from fanflow.errors import ConfigurationError

SHORTEST_TOKEN = 16
_OPEN_PATHS = {f"assets/{name}" for name in ASSETS}


class Dashboard:
    """The dashboard as a WSGI application, for visitors who have `token`."""

    def __init__(self, flow: Fanflow, token: str, *, read_only: bool = False) -> None:
        if len(token) < SHORTEST_TOKEN:
            raise ConfigurationError(
                f"The dashboard's token must have at least {SHORTEST_TOKEN} characters. "
                "Make one with `openssl rand -hex 32`."
            )
        self._flow, self._token, self._read_only = flow, token, read_only
        # Browsers share cookies between ports, so each token has a cookie of its own.
        self._cookie = f"fanflow_{self._derived('name')[:8]}"
        self._session = self._derived("session")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            return self._handle(Request(environ))(environ, start_response)
        except HTTPException as refusal:  # A body that is too large or malformed.
            return refusal(environ, start_response)

    def _handle(self, request: Request) -> Response:
        base, path = request.script_root, request.path.removeprefix("/")
        offered = request.form.get("token") or request.args.get("token")
        signs_in = offered is not None and wsgi.same_secret(offered.strip(), self._token)

        def respond(visit: Visit) -> Answer:
            if signs_in:
                # Takes the token out of the address bar.
                query = {name: value for name, value in visit.query.items() if name != "token"}
                return redirect(visit.url(*path.split("/"), **query))
            if path in _OPEN_PATHS or self._is_signed_in(request):
                return routes.respond(self._flow, visit)
            form = page(visit, "sign_in.html", 401, was_wrong=offered is not None)
            return Answer(form.body, form.status, {"WWW-Authenticate": "Bearer"})

        response = wsgi.serve(request, base, path, not self._read_only, respond)
        if signs_in:
            wsgi.set_cookie(request, response, base, self._cookie, self._session)
        return response

    def _is_signed_in(self, request: Request) -> bool:
        bearer = request.authorization.token if request.authorization else None
        return wsgi.same_secret(bearer or "", self._token) or wsgi.same_secret(
            request.cookies.get(self._cookie, ""), self._session
        )

    def _derived(self, purpose: str) -> str:
        return hmac.new(self._token.encode(errors="replace"), purpose.encode(), "sha256").hexdigest()
