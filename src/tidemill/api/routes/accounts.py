"""Tokens, and signing a browser in with a one-time link."""

import asyncio
from dataclasses import dataclass

from starlette.responses import Response

from tidemill.api.calls import Call, Routes
from tidemill.api.middleware import cookie_name
from tidemill.api.replies import done, reply
from tidemill.api.tokens import ADMIN, USER, VIEWER, TokenView

routes = Routes("access")


@dataclass
class Me:
    user: str
    role: str


@dataclass
class TokenWanted:
    name: str
    role: str = USER


@dataclass
class NewToken:
    name: str
    role: str
    token: str


@dataclass
class SignInLink:
    path: str
    url: str | None  # only through the home's socket; others know the server's address better than it does


@routes.add("GET /me", VIEWER, gives=Me, browser=True)
async def show_me(call: Call) -> Response:
    """Whom the token stands for."""
    return reply(Me(call.identity.user, call.identity.role))


@routes.add("GET /tokens", ADMIN, gives=list[TokenView])
async def list_tokens(call: Call) -> Response:
    """Names and roles. No secret is kept, so none is shown."""
    return reply(call.app_state.access.tokens.views())


@routes.add("POST /tokens", ADMIN, takes=TokenWanted, gives=NewToken, status=201)
async def create_token(call: Call) -> Response:
    """Makes a token. This reply is the only place where it shows."""
    wanted = await call.read(TokenWanted)
    secret = await asyncio.to_thread(call.app_state.access.tokens.create, wanted.name, wanted.role)
    return reply(NewToken(wanted.name, wanted.role, secret), 201)


@routes.add("DELETE /tokens/{name}", ADMIN)
async def revoke_token(call: Call, name: str) -> Response:
    """Ends a token at once, with its cookies, streams and sessions. Its jobs go on."""
    await asyncio.to_thread(call.app_state.access.tokens.revoke, name)
    call.app_state.middleware.abort_revoked()
    return done()


@routes.add("POST /sign-in-links", VIEWER, gives=SignInLink, status=201)
async def create_sign_in_link(call: Call) -> Response:
    """A link that signs a browser in to the dashboard, once, as the caller."""
    base = None if call.identity.token else await call.app_state.dashboard_url()
    path = f"/sign-in?code={call.app_state.access.links.issue(call.identity)}"
    return reply(SignInLink(path, base and base + path), 201)


@routes.add("POST /sign-out", VIEWER, browser=True)
async def sign_out(call: Call) -> Response:
    """Ends the browser's sign-in."""
    response = done()
    if call.identity.browser:
        call.app_state.access.cookies.use_once(call.cookies[cookie_name(call)])
        response.delete_cookie(cookie_name(call))
    return response
