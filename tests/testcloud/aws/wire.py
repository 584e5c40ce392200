"""AWS's wire formats: requests in, replies and errors out."""

import base64
import json
import re
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

from moto.core.parse import EC2QueryParser
from moto.core.utils import get_service_model

_SCOPE = re.compile(r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)/")
_SERVICE_BY_SIGNING_NAME = {"elasticfilesystem": "efs", "servicequotas": "service-quotas"}
_STATUS_BY_CODE = {
    "AuthFailure": 401,
    "ExpiredToken": 403,
    "InsufficientInstanceCapacity": 500,
    "InternalError": 500,
    "RequestLimitExceeded": 503,
    "UnauthorizedOperation": 403,
    "Unavailable": 503,
    "DryRunOperation": 412,
}

HANDLERS = {}


def handles(action, service="ec2"):
    """Register `handler(cloud, call)`. It returns the reply's fields, or None to let moto answer."""

    def register(handler):
        HANDLERS[service, action] = handler
        return handler

    return register


class ApiError(Exception):
    def __init__(self, code, message, status=None):
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message
        self.status = status or _STATUS_BY_CODE.get(code, 400)


@dataclass
class Call:
    """One HTTP request. For EC2 and JSON services `params` looks like the arguments given to boto3."""

    service: str
    action: str
    params: dict
    region: str
    access_key: str
    at: float = 0.0
    error: str | None = field(default=None)


def refuse_dry_run(call):
    if call.params.get("DryRun"):
        raise ApiError("DryRunOperation", "The request would have succeeded, but DryRun is set.")


@cache
def _operation(service, action):
    return get_service_model(service).operation_model(action)


def _rest_action(service, method, path):
    for name in get_service_model(service).operation_names:
        http = _operation(service, name).http
        if http["method"] == method and re.fullmatch(re.sub(r"{\w+}", "[^/]+", http["requestUri"]), path):
            return name
    return path


def parse_call(method, path, headers, body):
    scope = _SCOPE.search(headers.get("Authorization", ""))
    if not scope:
        raise ApiError("AuthFailure", "The request is not signed.")
    access_key, region, signing_name = scope.groups()
    service = _SERVICE_BY_SIGNING_NAME.get(signing_name, signing_name)
    if target := headers.get("X-Amz-Target"):
        action, params = target.rpartition(".")[2], json.loads(body or "{}")
    elif "urlencoded" in headers.get("Content-Type", ""):
        params = dict(parse_qsl(body.decode(), keep_blank_values=True))
        action = params.pop("Action")
        if service == "ec2":
            params = EC2QueryParser(_operation(service, action)).parse({"values": params})
    else:
        url = urlsplit(path)
        action = _rest_action(service, method, url.path)
        params = dict(parse_qsl(url.query)) | (json.loads(body) if body.startswith(b"{") else {})
    return Call(service, action, params, region, access_key)


def _xml(shape, value):
    kind = shape.type_name
    if kind == "structure":
        parts = []
        for name, inner in value.items():
            if inner is not None and (member := shape.members.get(name)):
                tag = member.serialization.get("name", name)
                parts.append(f"<{tag}>{_xml(member, inner)}</{tag}>")
        return "".join(parts)
    if kind == "list":
        return "".join(f"<item>{_xml(shape.member, item)}</item>" for item in value)
    if kind == "boolean":
        return "true" if value else "false"
    if kind == "timestamp":
        return value.strftime("%Y-%m-%dT%H:%M:%S.000Z")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return escape(str(value))


def encode_reply(call, fields):
    """Status, headers and body for a handler's result."""
    if call.service != "ec2":
        return 200, {"Content-Type": "application/x-amz-json-1.1"}, json.dumps(fields).encode()
    shape = _operation("ec2", call.action).output_shape
    inner = _xml(shape, fields) if shape else "<return>true</return>"
    body = f"<{call.action}Response><requestId>0</requestId>{inner}</{call.action}Response>"
    return 200, {"Content-Type": "text/xml"}, body.encode()


def encode_error(service, error):
    detail = f"<Error><Code>{error.code}</Code><Message>{escape(error.message)}</Message></Error>"
    if service == "ec2":
        body = f"<Response><Errors>{detail}</Errors><RequestID>0</RequestID></Response>"
    elif service in ("iam", "sts"):
        body = f"<ErrorResponse>{detail}<RequestId>0</RequestId></ErrorResponse>"
    else:
        headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amzn-ErrorType": error.code}
        return error.status, headers, json.dumps({"__type": error.code, "message": error.message}).encode()
    return error.status, {"Content-Type": "text/xml"}, body.encode()
