"""The page at `/`."""

from starlette.responses import HTMLResponse, Response


def page_response() -> Response:
    return HTMLResponse("<!doctype html><title>Inlaid</title>")
