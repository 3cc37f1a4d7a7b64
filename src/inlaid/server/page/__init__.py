"""The page at `/`: this folder's files as one document, which may reach only its own server."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse, Response

# Joined into one module, in this order.
SCRIPTS = (
    "api.js",
    "storage.js",
    "views.js",
    "markdown.js",
    "turn.js",
    "draft.js",
    "messages.js",
    "uses.js",
    "chat.js",
)


def page_response() -> Response:
    document, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return HTMLResponse(document, headers=headers)


@cache
def _assemble() -> tuple[str, str]:
    style, script = _read("style.css"), "\n".join(map(_read, SCRIPTS))
    policy = [
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src blob: data:",
        "media-src blob:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # No string can be assigned as markup.
    ]
    return Template(_read("index.html")).substitute(style=style, script=script), "; ".join(policy)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
