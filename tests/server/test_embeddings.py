import numpy as np
import pytest

from inlaid import Engine, Image
from tests import tiny
from tests.server.running import CHAT, asking, data_url, encoded, part

ROUTE = "/v1/embeddings"
PICTURE = tiny.picture(50, 30)
URL = data_url(encoded(PICTURE))


@pytest.fixture(scope="module")
def expected(siglip):
    with Engine(siglip.folder, device="cpu") as engine:
        return engine.embed(["the cat", Image(PICTURE), [Image(PICTURE), "the cat"]])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])  # By default, base64.
def test_the_official_client(client, siglip, expected, options):
    inputs = ["the cat", {"image": URL}, {"text": "the cat", "image": {"url": URL}}]
    answer = client.embeddings.create(model=str(siglip.folder), input=inputs, **options)
    assert [entry.index for entry in answer.data] == [0, 1, 2]
    np.testing.assert_array_equal(np.float32([e.embedding for e in answer.data]), expected)
    assert answer.usage.prompt_tokens == 2 * (7 + 25)  # Tokens and patches.


def test_messages_get_one_vector_from_the_first_model_that_makes_any(server, siglip, expected):
    messages = asking(part("image", URL), "the cat")["messages"]
    answer = server.call(ROUTE, {"messages": messages, "dimensions": 4}).json
    assert answer["model"] == str(siglip.folder)
    (entry,) = answer["data"]
    assert np.allclose(entry["embedding"], expected[2, :4] / np.linalg.norm(expected[2, :4]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "either input or messages"),
        ({"input": []}, "at least 1"),
        ({"input": [[1, 2]]}, "not token ids"),
        ({"input": [{}]}, "needs a text"),
        ({"input": ["a", {"image": data_url(b"junk")}]}, "input 1"),
        ({"input": {"image": "/some/picture.png"}}, "--allow-media-folder"),
        ({"input": {"audio": URL}}, "no audio"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "must be the user's"),
    ],
)
def test_bad_requests(server, body, cause):
    response = server.call(ROUTE, body)
    assert response.status == 400
    assert cause in response.json["error"]["message"]


def test_the_wrong_kind_of_model(server, model, siglip):
    assert "cannot embed" in server.call(ROUTE, {"input": "a", "model": model}).text
    assert "cannot chat" in server.call(CHAT, asking("a", model=str(siglip.folder))).text
