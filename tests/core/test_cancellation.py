"""Work on a caller's thread ends when the caller leaves, or the engine closes."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest

from inlaid import AsyncEngine, Engine, InlaidError, Video
from inlaid.media.source import Content
from inlaid.server.app import create_app
from inlaid.server.settings import Settings
from tests import tiny
from tests.media.conftest import server  # noqa: F401 (a fixture)
from tests.media.makers import video_bytes
from tests.server.running import CHAT, asking, data_url, encoded, part, until


@pytest.fixture(scope="module")
def video():
    return video_bytes([np.array(tiny.picture(64, 48, seed)) for seed in range(30)], 10)


class Crawl:
    """Makes FFmpeg read one file a byte at a time, so that decoding it would take minutes."""

    def __init__(self, size):
        self._size, self._read_at = size, Content.read_at
        self._readers, self._last_read = set(), 0.0
        self.over = threading.Event()

    def read_at(self, content, offset, count):
        if content.size == self._size and 2048 < count < 1 << 20 and not self.over.wait(0.01):
            self._readers.add(threading.current_thread())
            self._last_read, count = time.monotonic(), 1
        return self._read_at(content, offset, count)

    def begun(self, readers=1):
        until(lambda: len(self._readers) == readers, seconds=30)

    def ended(self):
        try:
            until(lambda: time.monotonic() > self._last_read + 0.3, seconds=5)
        finally:
            self.over.set()


@pytest.fixture
def crawl(monkeypatch, video):
    crawl = Crawl(len(video))
    monkeypatch.setattr(Content, "read_at", lambda *arguments: crawl.read_at(*arguments))
    yield crawl
    crawl.over.set()


async def abandon(calls, once):
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.to_thread(once)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


@pytest.mark.parametrize("call", ["chat", "stream", "generate", "embed"])
def test_a_cancelled_call_stops_decoding(smolvlm, siglip, video, crawl, call):
    async def main():
        async with AsyncEngine((siglip if call == "embed" else smolvlm).folder) as engine:
            begin = {
                "chat": lambda: engine.chat([Video(video)]),
                "stream": lambda: anext(engine.stream([Video(video)])),
                "generate": lambda: engine.generate("<video>", [Video(video)]),
                "embed": lambda: engine.embed([Video(video)]),
            }[call]
            await abandon([begin()], once=crawl.begun)
            await asyncio.to_thread(crawl.ended)

    asyncio.run(main())


@pytest.mark.parametrize("call", ["chat", "embed"])
def test_closing_the_engine_stops_decoding(smolvlm, siglip, video, crawl, call):
    pool = ThreadPoolExecutor(1)
    with Engine((siglip if call == "embed" else smolvlm).folder) as engine:
        outcome = pool.submit(getattr(engine, call), [Video(video)])
        crawl.begun()
    crawl.ended()
    with pytest.raises(InlaidError, match="the engine is closed"):
        outcome.result(10)


def serve(settings, scenario):
    async def main():
        app = create_app(settings)
        client = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://localhost"
        )
        async with app.router.lifespan_context(app), client:
            await scenario(client)

    asyncio.run(main())


def test_videos_hold_up_no_picture_and_end_with_their_clients(smolvlm, video, crawl):
    async def scenario(client):
        body = asking(part("video", data_url(video)))
        videos = [asyncio.ensure_future(client.post(CHAT, json=body)) for _ in range(4)]
        await asyncio.to_thread(crawl.begun, 4)
        picture = asking(part("image", data_url(encoded(tiny.picture(40, 40)))))
        assert (await asyncio.wait_for(client.post(CHAT, json=picture), 10)).status_code == 200
        await abandon(videos, once=lambda: None)
        await asyncio.to_thread(crawl.ended)

    serve(Settings([str(smolvlm.folder)]), scenario)


def test_a_download_ends_with_its_client(smolvlm, server):  # noqa: F811
    hung_up = threading.Event()

    def stall(handler):
        handler.reply(200, {"Content-Length": 1000}, b"x")
        handler.rfile.read(1)
        hung_up.set()

    async def scenario(client):
        call = client.post(CHAT, json=asking(part("image", f"{server.url}/slow")))
        await abandon([call], once=lambda: until(lambda: server.requests))
        assert await asyncio.to_thread(hung_up.wait, 10)

    server.routes["/slow"] = stall
    serve(Settings([str(smolvlm.folder)], media_hosts=["127.0.0.1"]), scenario)
