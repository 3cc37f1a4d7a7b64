"""One line of a batch: its request, its parsing and its errors."""

import json
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, Protocol

from inlaid.errors import InlaidError

Json = dict[str, Any]
Outcomes = Generator[tuple[int, Json]]  # With their lines' numbers, as they finish.

ROUTES = {"/v1/chat/completions": "chat", "/v1/completions": "generate", "/v1/embeddings": "embed"}
# The one error that is no fault of the line itself, so the next run tries the line again.
NOT_LOADED = "model_not_loaded"


class Line(NamedTuple):
    number: int  # From 1, blank lines included.
    text: str


class Client(Protocol):
    """A loaded model that answers lines."""

    def answer(self, lines: Iterable[Line], /) -> Outcomes: ...


class Request(NamedTuple):
    custom_id: str | int
    url: str
    body: Json

    @property
    def model(self) -> str:
        """The model that the body names, or an empty string."""
        return self.body.get("model") or ""

    @property
    def ability(self) -> str:
        return ROUTES[self.url]


class BadLine(Exception):
    """A line that gets no response. `outcome` is what its row says instead."""

    def __init__(self, code: str, message: str, custom_id: str | int | None = None) -> None:
        super().__init__(message)
        self.outcome: Json = {
            "custom_id": custom_id,
            "response": None,
            "error": {"code": code, "message": message},
        }


class LoadError(InlaidError):
    """A model cannot be loaded, in this process or in an actor."""


def failure(text: str, code: str, message: str) -> Json:
    """The outcome of a line that was not answered."""
    try:
        return BadLine(code, message, parse(text).custom_id).outcome
    except BadLine as fault:
        return fault.outcome


def parse(text: str) -> Request:
    """Parse a line, or raise `BadLine`. The body is left for its route to check."""
    try:
        given = json.loads(text)
    except json.JSONDecodeError as error:
        message = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        raise BadLine("invalid_json_line", f"{message}; put each request on one line") from None
    except (ValueError, RecursionError):
        raise BadLine("invalid_json_line", "nests too deeply, or has too long a number") from None
    if not isinstance(given, dict):
        raise BadLine("invalid_json_line", "must be one object, with a custom_id, url and body")

    custom_id, url, body = given.get("custom_id"), given.get("url"), given.get("body")
    if not isinstance(custom_id, str | int) or isinstance(custom_id, bool):
        raise BadLine("invalid_request", "needs a custom_id, a string that no other line has")
    if given.get("method", "POST") not in ("POST", "post"):
        raise BadLine("invalid_request", "method must be POST", custom_id)
    if not isinstance(url, str) or url not in ROUTES:
        raise BadLine("invalid_url", f"url must be one of {', '.join(ROUTES)}", custom_id)
    if not isinstance(body, dict):
        raise BadLine("invalid_request", "body must be an object", custom_id)
    if body.get("stream"):
        raise BadLine("invalid_request", "a batch cannot stream; leave stream out", custom_id)
    if not isinstance(body.get("model"), str | None):
        raise BadLine("invalid_request", "model must be a string: a folder or a Hub id", custom_id)
    return Request(custom_id, url, body)
