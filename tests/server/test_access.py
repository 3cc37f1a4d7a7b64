import pytest
from starlette.datastructures import Headers

from inlaid.server.access import Access
from inlaid.server.errors import ApiError
from inlaid.server.settings import Settings
from tests.server.running import CHAT, asking, serving


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234"}, 200),
        ({"Host": "localhost:1234", "Origin": "http://localhost:1234"}, 200),
        ({"Host": "localhost:1234", "Origin": "http://localhost:9999"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_page_cannot_drive_the_server(server, headers, status):
    response = server.call(CHAT, asking("hi"), headers)
    assert response.status == status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_a_key_may_end_in_a_byte_that_is_a_space_in_latin_1():
    access = Access(Settings(["model"], api_key="voilà"))
    access.check(CHAT, Headers(raw=[(b"authorization", "Bearer voilà".encode())]))
    with pytest.raises(ApiError, match="key is wrong"):
        access.check(CHAT, Headers(raw=[(b"authorization", "Bearer voilÅ".encode())]))


def test_a_key_and_allowed_names(tmp_path, llama):
    flags = "--api-key=sesame", "--allow-host=box.example:80", "--allow-origin=https://app.example/"
    key = {"Authorization": "Bearer sesame"}
    with serving(tmp_path, llama.folder, *flags) as server:
        for wrong in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "Basic sesame"}):
            assert server.call(CHAT, asking("hi"), wrong).json["error"]["code"] == "invalid_api_key"
        paths = "/v1/models", "/metrics", "/health", "/"
        assert [server.call(path).status for path in paths] == [401, 401, 200, 200]
        headers = key | {"Host": "BOX.example", "Origin": "https://app.example"}
        response = server.call(CHAT, asking("hi"), headers)
        assert response.status == 200
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"
        assert (
            server.call("/v1/models", None, key | {"Origin": "https://other.example"}).status == 403
        )
        assert "sesame" not in server.log
