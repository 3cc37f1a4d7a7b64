"""Files to transcribe go to disk, under a limit of their own."""

import asyncio
import errno
import logging
import tempfile

import httpx2
import numpy as np
import pytest

from inlaid.server.app import create_app
from inlaid.server.settings import Settings
from tests.media.makers import make_wav
from tests.server.running import CHAT

ROUTE = "/v1/audio/transcriptions"
SILENCE = make_wav(np.zeros((8 * 44_100, 2), np.int16), 44_100)  # 1.4 MB


@pytest.fixture
def post(whisper):
    def send(route=ROUTE, settings=(), **request):
        async def main():
            app = create_app(Settings([str(whisper.folder)], max_body=1000, **dict(settings)))
            client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
            async with app.router.lifespan_context(app), client:
                return await client.post(f"http://localhost{route}", **request)

        return asyncio.run(main())

    return send


def in_pieces(pause=0.0, size=100_000):
    """The form as a stream that states no length."""
    form = httpx2.Request("POST", "http://localhost", files={"file": SILENCE})

    async def pieces():
        body = form.read()
        for start in range(0, len(body), size):
            yield body[start : start + size]
            await asyncio.sleep(pause)

    return {"content": pieces(), "headers": {"Content-Type": form.headers["Content-Type"]}}


@pytest.mark.parametrize("route", [ROUTE, "/v1/audio/translations"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_upload_may_be_larger_than_a_body(post, caplog, route, is_chunked):
    with caplog.at_level(logging.INFO, "inlaid.server"):
        response = post(route, **(in_pieces() if is_chunked else {"files": {"file": SILENCE}}))
    assert (response.status_code, response.json()["usage"]["seconds"]) == (200, 8)
    assert f"POST {route} 200" in caplog.text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_its_own_limit_names_its_own_flag(post, is_chunked):
    request = in_pieces() if is_chunked else {"files": {"file": SILENCE}}
    response = post(settings={"max_upload": 500_000}, **request)
    assert (response.status_code, "--max-upload" in response.text) == (413, True)


def test_what_would_be_read_into_memory_keeps_the_smaller_limit(post):
    assert "--max-body" in post(CHAT, files={"file": SILENCE}).text
    assert "--max-body" in post(data={"prompt": "x" * 2000}).text
    many = {f"field{number}": "x" for number in range(100)}
    assert "Too many fields" in post(data=many, files={"file": SILENCE}).text


def test_a_steady_upload_gets_the_time_that_it_needs_but_a_drip_does_not(post):
    impatient = {"client_seconds": 1.5}
    assert post(settings=impatient, **in_pieces(pause=0.12)).status_code == 200
    assert post(settings=impatient, **in_pieces(pause=0.12, size=10)).status_code == 408


def test_a_full_disk_is_not_the_clients_fault(post, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", fail)
    response = post(files={"file": SILENCE})
    assert (response.status_code, "No space left" in response.text) == (507, True)
