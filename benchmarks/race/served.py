"""The loads as a client of an OpenAI server sees them. Only the follow-up can hit a cache."""

import base64
import http.client
import json
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import psutil

from benchmarks.race import loads

WORDS = ["apple", "bridge", "candle", "desert", "field", "glass", "island", "paper", "road", "snow"]


class Timed(NamedTuple):
    first: float  # Seconds to the first text.
    whole: float
    text: str
    usage: dict


@contextmanager
def started(command):
    """A server of our own on loopback. `command` takes `--host` and `--port`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            server = Server(process, port)
            while not server.is_healthy():
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} ended with {process.returncode}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


class Server:
    def __init__(self, process, port):
        self.process, self.port = psutil.Process(process.pid), port

    def is_healthy(self):
        with suppress(OSError), self._connection() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    @contextmanager
    def posted(self, path, body):
        with self._connection() as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            if (response := connection.getresponse()).status != 200:
                raise SystemExit(response.read().decode())
            yield response

    def measure(self, load, jpeg):
        return self.photo(jpeg) if load == "photo" else getattr(self, load)()

    def photo(self, jpeg):
        url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
        picture = {"type": "image_url", "image_url": {"url": url}}
        talk = [_said("user", loads.QUESTION, picture)]
        with ThreadPoolExecutor(1) as pool:
            asking, peak = pool.submit(self._ask, talk, loads.ANSWER_TOKENS), 0
            while not asking.done():
                peak = max(peak, self.process.memory_info().rss)
                time.sleep(0.05)
        first = asking.result()
        talk += [_said("assistant", first.text), _said("user", loads.FOLLOW_UP_QUESTION)]
        again = self._ask(talk, 4)
        return {loads.PHOTO: first.first, loads.FOLLOW_UP: again.first, loads.MEMORY: peak / 1e9}

    def prefill(self):
        timed = self._ask(_story(loads.LONG_PROMPT_TOKENS), 4)
        return {loads.PREFILL: timed.usage["prompt_tokens"] / timed.first}

    def decode(self):
        timed = self._ask(_story(8), loads.DECODE_TOKENS)
        return {loads.DECODE: (timed.usage["completion_tokens"] - 1) / (timed.whole - timed.first)}

    def crowd(self):
        stories, start = [_story(8) for _ in range(loads.STREAMS)], time.perf_counter()
        with ThreadPoolExecutor(len(stories)) as pool:
            answers = list(pool.map(lambda story: self._ask(story, loads.ANSWER_TOKENS), stories))
        tokens = sum(answer.usage["completion_tokens"] for answer in answers)
        return {loads.CROWD: tokens / (time.perf_counter() - start)}

    def _ask(self, messages, tokens):
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        pieces, times, usage, start = [], [], None, time.perf_counter()
        with self.posted("/v1/chat/completions", body) as response:
            for line in response:
                event = json.loads(line.removeprefix(b"data:")) if b"{" in line else {}
                usage = event.get("usage") or usage
                if event.get("choices") and (text := event["choices"][0]["delta"].get("content")):
                    pieces.append(text)
                    times.append(time.perf_counter() - start)
        whole = time.perf_counter() - start
        return Timed(min(times, default=whole), whole, "".join(pieces), usage)

    def _connection(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port))


def _said(role, text, *media):
    return {"role": role, "content": [*media, {"type": "text", "text": text}] if media else text}


def _story(words):
    topics = " ".join(random.choices(WORDS, k=words))
    return [_said("user", f"{random.randrange(10**9)} Tell a long story about: {topics}")]
