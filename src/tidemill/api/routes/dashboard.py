"""What lies outside /api/v1: the pages, signing in, health and metrics. Also the API's description."""

from starlette.responses import RedirectResponse, Response

from tidemill.api import pages
from tidemill.api.access import COOKIE_LIFE_S
from tidemill.api.calls import Call, Routes
from tidemill.api.middleware import cookie_name
from tidemill.api.replies import HTML, JSON, reply
from tidemill.api.tokens import VIEWER
from tidemill.schema import wire

PROMETHEUS_TEXT = "text/plain; version=0.0.4"

routes = Routes("server", prefix="")


@routes.add("GET /healthz", None, gives=dict[str, bool])
async def check_health(call: Call) -> Response:
    """Answers while the controller runs."""
    return reply({"ok": True})


@routes.add("GET /metrics", VIEWER, gives=PROMETHEUS_TEXT, browser=True)
async def read_metrics(call: Call) -> Response:
    """For Prometheus."""
    from prometheus_client import generate_latest

    from tidemill.api.metrics import ControllerCollector

    return Response(generate_latest(ControllerCollector(call.app_state)), media_type=PROMETHEUS_TEXT)


@routes.add(f"GET {wire.API}/openapi.json", VIEWER, gives=JSON, browser=True)
async def describe_api(call: Call) -> Response:
    """This description."""
    from tidemill.api.openapi import describe

    return reply(describe(call.app))


@routes.add("GET /", VIEWER, gives=HTML, browser=True)
async def show_dashboard(call: Call) -> Response:
    return pages.dashboard_page()


@routes.add("GET /static/{name}", VIEWER, gives=HTML, browser=True)
async def read_static_file(call: Call, name: str) -> Response:
    return pages.static_file(name)


@routes.add("GET /sign-in", None, gives=HTML)
async def sign_in(call: Call, code: str | None = None) -> Response:
    access = call.app_state.access
    access.check_host(call.headers)
    if code is None:
        return pages.sign_in_page()
    try:
        cookie = access.sign_in(access.by_link(code))
    except wire.SignInError:
        return pages.sign_in_page(401)
    # A fragment reaches the page's script, and no server or proxy.
    response = RedirectResponse(f"/#key={access.csrf_key(cookie)}", 303)
    is_secure = call.scope["scheme"] == "https" or call.headers.get("x-forwarded-proto") == "https"
    response.set_cookie(
        cookie_name(call), cookie, COOKIE_LIFE_S, secure=is_secure, httponly=True, samesite="strict"
    )
    return response
