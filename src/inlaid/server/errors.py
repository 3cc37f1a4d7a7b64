"""OpenAI's error object, for every way that a request can fail."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from inlaid.errors import CheckpointError, InlaidError, InputError


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = "invalid_request_error" if status < 500 else "server_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """A JSON response in ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(value), status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return _from_validation(error.errors()[0])
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case InputError():
            return ApiError(400, str(error))
        case CheckpointError():
            return ApiError(503, str(error))
        case InlaidError():
            return ApiError(500, str(error))
    return ApiError(500, "the server failed on this request; see its log")


def no_such_route(
    method: str, path: str, routes: Collection[str], error: HTTPException
) -> ApiError:
    """The error for an unknown path or method. It says what the client may have meant."""
    if error.status_code == 405:
        remedy = f"use {(error.headers or {}).get('Allow', 'another method')}"
    elif f"/v1{path}" in routes:
        remedy = f"it is at /v1{path}, so end the client's base URL with /v1"
    elif (shorter := path.removeprefix("/v1")) in routes:
        remedy = f"it is at {shorter}, so leave /v1 out of the client's base URL"
    else:
        remedy = f"use one of {', '.join(routes)}"
    message = f"there is no {method[:10]} {path[:200]}; {remedy}"
    return ApiError(error.status_code, message, headers=error.headers)


def _from_validation(fault: Mapping[str, Any]) -> ApiError:
    # Steps in angle brackets name the branch of a union, which is nothing that the client wrote.
    path = [str(step)[:80] for step in fault["loc"][1:] if not str(step).startswith("<")]
    if fault["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {fault['ctx']['error']} at {path[0]}")
    if not path:
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    param = ".".join(path)
    if fault["type"] == "extra_forbidden":
        message = f"{param} is not supported; leave it out"
        return ApiError(400, message, param=param, code="unsupported_parameter")
    return ApiError(400, f"{param}: {fault['msg'][:300]}", param=param)
