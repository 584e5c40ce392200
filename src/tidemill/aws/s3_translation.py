"""Translates botocore's errors into messages that name the cause and the cure."""

from __future__ import annotations

import re

from botocore import exceptions

from tidemill.aws.credentials import MfaCodeNeededError
from tidemill.aws.s3_errors import (
    CREDENTIAL_CODES,
    DENIED_CODES,
    MISSING_CODES,
    NO_ANSWER,
    NO_BUCKET,
    NO_CREDENTIALS,
    S3Error,
)
from tidemill.common.s3_address import S3Address

MAX_QUOTED_CHARS = 300

_CURES = {
    NO_ANSWER: "Check the network, and AWS_ENDPOINT_URL_S3 if the store is not AWS's.",
    NO_BUCKET: "Check the bucket's name, and AWS_ENDPOINT_URL_S3 if the store is not AWS's.",
    "InvalidObjectState": "It is archived: restore it first.",
    **dict.fromkeys(MISSING_CODES, "Check its name."),
    **dict.fromkeys(DENIED_CODES, "`tidemill iam-policy --bucket ADDRESS` prints the permissions to grant."),
    **dict.fromkeys(
        CREDENTIAL_CODES,
        "Set or renew the controller's AWS credentials, or name a profile with `s3_profile` in config.yaml.",
    ),
}


def translate(error: Exception, operation: str, address: S3Address) -> S3Error:
    code, detail, status = _read_error(error)
    words = " ".join(detail.split())[:MAX_QUOTED_CHARS].rstrip(".")
    message = f"{operation} failed for {address} ({code}): {words}. {_CURES.get(code, '')}"
    return S3Error(message.strip(), code, status)


def _read_error(error: Exception) -> tuple[str, str, int]:
    if isinstance(error, exceptions.ClientError):
        body = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_role = error.operation_name.startswith("AssumeRole")
        code = NO_CREDENTIALS if is_role else body.get("Code") or str(status)
        return code, body.get("Message") or "no reason was given", status
    if isinstance(error, (exceptions.ParamValidationError, ValueError)):
        return "BadRequest", str(error), 0
    if isinstance(error, (exceptions.ConnectionError, exceptions.HTTPClientError)):
        return NO_ANSWER, re.sub(r'(://[^/"\s]+)/[^"\s]*', r"\1", str(error)), 0  # the host says enough
    if isinstance(error, (exceptions.IncompleteReadError, exceptions.FlexibleChecksumError)):
        return NO_ANSWER, str(error), 0
    # botocore's other errors are about profiles and keys, as is its RuntimeError.
    if isinstance(error, (exceptions.BotoCoreError, RuntimeError, MfaCodeNeededError)):
        return NO_CREDENTIALS, str(error), 0
    return NO_ANSWER, "the answer was not one of S3", 0
