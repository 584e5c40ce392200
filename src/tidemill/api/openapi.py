"""The OpenAPI description. It is built on first use, so that starting does not pay for it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from tidemill.api.bodies import body_adapter
from tidemill.api.calls import RouteRule
from tidemill.api.replies import BYTES, HTML, JSON
from tidemill.version import __version__

_REF = "#/components/schemas/{model}"
_INTRODUCTION = (
    "Send a token as `Authorization: Bearer TOKEN`; `x-role` is the least role that an operation needs. "
    "The WebSocket `/api/v1/sessions?target=JOB&rank=N` carries a byte stream to a node's agent."
)
_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["kind", "message"],
            "properties": {"kind": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}
_REFUSALS = {
    "400": "The request is wrong; the message says how.",
    "401": "The token is missing, unknown or revoked.",
    "403": "The caller may not do this.",
    "404": "There is no such thing.",
    "409": "The request does not suit the present state.",
    "413": "The body is too large.",
    "429": "Too many requests. Nothing was done.",
    "503": "It cannot be done just now.",
}


@functools.cache
def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="Tidemill", version=__version__, description=_INTRODUCTION, routes=app.routes
    )
    schemas: dict[str, Any] = {"Error": _ERROR_SCHEMA}
    for rule in app.state.rules:
        if rule.gives == HTML:
            del document["paths"][rule.path]
        else:
            _complete(document["paths"][rule.path][rule.method.lower()], rule, schemas)
    document["security"] = [{"token": []}]
    document["components"] = {
        "schemas": schemas,
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _complete(operation: dict[str, Any], rule: RouteRule, schemas: dict[str, Any]) -> None:
    success: dict[str, Any] = {"description": "Done."}
    if rule.gives is not None:
        success["content"] = _content(rule.gives, TypeAdapter, schemas)
    operation["responses"] = {str(rule.status): success}
    if rule.takes is not None:
        content = _content(rule.takes, body_adapter, schemas)
        operation["requestBody"] = {"required": rule.takes != BYTES, "content": content}
    if rule.role is None:
        operation["security"] = []
        return
    operation["x-role"] = rule.role
    error = {JSON: {"schema": {"$ref": _REF.format(model="Error")}}}
    operation["responses"].update(
        {code: {"description": text, "content": error} for code, text in _REFUSALS.items()}
    )


def _content(
    form: Any, adapter: Callable[[Any], TypeAdapter[Any]], schemas: dict[str, Any]
) -> dict[str, Any]:
    if isinstance(form, str):
        return {form: {"schema": {"type": "string", "format": "binary"}} if form == BYTES else {}}
    if inspect.isfunction(form):
        return {JSON: {"schema": form()}}
    found, definitions = TypeAdapter.json_schemas([("it", "validation", adapter(form))], ref_template=_REF)
    schemas.update(definitions.get("$defs", {}))
    return {JSON: {"schema": found["it", "validation"]}}
