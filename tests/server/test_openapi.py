"""Requests generated from our own OpenAPI document."""

import json
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

EXAMPLES = {
    "/v1/chat/completions": 40,
    "/v1/completions": 40,
    "/v1/responses": 40,
    "/v1/embeddings": 40,
    "/v1/audio/speech": 10,
}


@pytest.fixture(scope="module")
def document(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def parts_of(body, path):
    """Deals the optional fields into three bodies, since one bad field hides all the others."""
    if not isinstance(body, dict):
        return [body]
    needed = {k: v for k, v in body.items() if k in ("messages", "prompt", "input")}
    if path == "/v1/completions" and "prompt_embeds" not in body:
        needed.setdefault("prompt", "hi")  # The document cannot say that one of the two is needed.
    if path == "/v1/responses":
        needed |= {"input": body.get("input") or "hi", "max_output_tokens": 4}
    if "completions" in path:
        needed["n"] = 1
    # A random model's name would stop every request at the door.
    optional = [(k, v) for k, v in body.items() if k not in needed and k != "model"]
    return [needed | dict(optional[start::3]) for start in range(min(3, len(optional)) or 1)]


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", EXAMPLES)
def test_no_generated_request_gets_a_5xx(document, server, path, mode):
    statuses = set()

    @settings(max_examples=EXAMPLES[path], suppress_health_check=list(HealthCheck))
    @given(document[path]["POST"].as_strategy(generation_mode=mode))
    def call(case):
        assume(not re.search("https?:", json.dumps(case.body, default=str), re.IGNORECASE))
        for body in parts_of(case.body, path):
            case.body = body
            statuses.add(case.call_and_validate(checks=[not_a_server_error]).status_code)

    call()
    assert (200 if mode is schemathesis.GenerationMode.POSITIVE else 400) in statuses


def test_no_other_route_gives_a_5xx(document):
    operations = [result.ok() for result in document.get_all_operations()]

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.one_of([o.as_strategy() for o in operations if o.method.upper() == "GET"]))
    def call(case):
        case.call_and_validate(checks=[not_a_server_error])

    call()
