"""Requests generated from our own OpenAPI document."""

import json
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

EXAMPLES = {
    "/v1/chat/completions": 120,
    "/v1/completions": 120,
    "/v1/embeddings": 120,
    "/v1/audio/speech": 30,
}


@pytest.fixture(scope="module")
def document(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", EXAMPLES)
def test_no_generated_request_gets_a_5xx(document, server, path, mode):
    statuses = set()

    @settings(max_examples=EXAMPLES[path], suppress_health_check=list(HealthCheck))
    @given(document[path]["POST"].as_strategy(generation_mode=mode), st.randoms())
    def call(case, random):
        assume(not re.search("https?:", json.dumps(case.body, default=str), re.IGNORECASE))
        if isinstance(case.body, dict):
            # A random model's name, or any one bad field, would stop it at the door.
            kept = [name for name in case.body if random.random() < 0.3 and name != "model"]
            needed = ["messages", "prompt", "input"]
            one = {"n": 1} if "completions" in path else {}
            case.body = {k: v for k, v in case.body.items() if k in kept + needed} | one
            if path == "/v1/completions" and not case.body.keys() & {"prompt", "prompt_embeds"}:
                case.body["prompt"] = "hi"  # The document cannot say that one of the two is needed.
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
