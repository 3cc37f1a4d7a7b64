"""Puts a server of its own under mixed load on loopback, and checks that it stays sound.

    python -m benchmarks.soak photo.jpg clip.mp4

A tenth of the requests are malformed, and a tenth are dropped midway. Among them are schemas
thousands of references deep, pictures of 20,000,000 x 1 pixels, 64 answers at once, and long videos
whose clients leave. The photo must come to 13 tiles or more, as a 4:3 one does. The exit status is
1 if a check fails.

After the load, three things are timed on the idle server: a stream beside a photo, a short request
beside one for 64 answers, and how long the server goes on working for four abandoned videos.

The memory budget is small, so that every cache is full by half-time and is then churned. The plan
leaves out Python and torch, so resident memory is held to

    bound = baseline + plan
    baseline = resident before the load - the plan's weights

where "before the load" is after one text request with a schema and one damaged video. Those bring
in the libraries that load at first use, and run no encoder. What is held to the bound is the level:
the median of the samples from the last quarter of the requests. The peak is only reported, since it
includes media that is being decoded, which the plan leaves out too. Memory has levelled off if that
level is at most 2% above the third quarter's.
"""

import argparse
import http.client
import io
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image, ImageOps

from benchmarks.taking_turns import tinted
from inlaid.config import EngineConfig
from inlaid.models.defaults import CHAT_MODEL
from inlaid.ops import PAGE_TOKENS
from inlaid.scheduling.memory import format_size
from tests.media.makers import video_bytes
from tests.server.running import CHAT, asking, data_url, encoded, part, serving, until

MAX_STALL_SECONDS = 0.5
MAX_START_SECONDS = MAX_STOP_SECONDS = 1.0
MAX_GROWTH = 0.02
PHOTO_TILES = 13
FULL = 0.9  # A cache evicts whole entries, so it rarely holds exactly its capacity.
SETTLE_SECONDS = 10
PATIENCE_SECONDS = 600  # The openai client's. Photos wait for each other's tiles.

# The shares of the good requests, in thousandths.
GOOD = {
    **{"text": 710, "schema": 100, "many_answers": 10},
    **{"picture": 110, "known_picture": 60, "video": 8, "photo": 2},
}
DROPPED = {"text": 750, "many_answers": 50, "picture": 80, "video": 20, "long_video": 100}
TOPICS = ["rivers", "bread", "glass", "the moon", "bicycles", "owls", "chess", "volcanoes"]
SCHEMA = {
    "type": "object",
    "properties": {"real": {"type": "boolean"}},
    "required": ["real"],
    "additionalProperties": False,
}
ENDLESS = {"max_tokens": None, "ignore_eos": True}


class Bodies:
    """Requests by kind. Each number gives new text and, where it says so, new pixels."""

    def __init__(self, photo, video):
        self._photo = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
        self._small = ImageOps.contain(self._photo, (512, 512))
        self._video = video.read_bytes()
        self._long_video = _long_video()
        self._one_row = encoded(Image.new("1", (20_000_000, 1)))

    def text(self, number):
        topic = TOPICS[number % len(TOPICS)]
        question = f"Question {number}: what should everybody know about {topic}, and why?"
        return asking(question, max_tokens=8 + number % 17, temperature=number % 3 / 2, seed=number)

    def schema(self, number):
        wanted = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        return self.text(number) | {"response_format": wanted, "max_tokens": 32}

    def many_answers(self, number):
        return self.text(number) | {"n": 64, "temperature": 1, "max_tokens": 8}

    def deep_schema(self, number):
        links = ({"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000))
        chain = {str(n): link for n, link in enumerate(links)}
        deep = {"$defs": chain | {"5000": SCHEMA}, "$ref": "#/$defs/0"}
        wanted = {"type": "json_schema", "json_schema": {"schema": deep}}
        return self.text(number) | {"response_format": wanted}

    def picture(self, number):
        return self._about(number, "image", _marked(self._small, number), detail="low")

    def known_picture(self, number):
        return self._about(number, "image", tinted(self._small, 0), detail="low")

    def photo(self, number):
        return self._about(number, "image", _marked(self._photo, number))

    def video(self, number):
        return self._about(number, "video", self._video, max_frames=2)

    def long_video(self, number):
        return self._about(number, "video", self._long_video)

    def damaged_video(self, number):
        return self._about(number, "video", self._video[:200])

    def malformed(self, number):
        good = self.text(number)
        faults = [
            json.dumps(good)[:-9],
            b"\xff\xfe\x00",
            [good],
            good | {"messages": []},
            good | {"temperature": -1},
            good | {"max_tokens": "many"},
            good | {"colour": "red"},
            good | {"model": "another"},
            good
            | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}},
            asking("word " * 20_000),
            self._about(number, "image", b"not a picture"),
            self._about(number, "image", tinted(self._small, 0)[:2000]),
            self.damaged_video(number),
            self._about(number, "image", self._one_row),
            self.deep_schema(number),
        ]
        return random.Random(number).choice(faults)

    def _about(self, number, kind, data, **options):
        media = part(kind, data_url(data), **options)
        return asking(media, f"Question {number}: what is this?", max_tokens=8)


def _long_video(repeats=90):
    """Fifteen minutes of 1080p in a few hundred kB: one stretch of ten seconds, over and over."""
    stretch = video_bytes([np.zeros((1080, 1920, 3), np.uint8)] * 250, 25, preset="veryfast", bf=0)
    with av.open(whole := io.BytesIO(), "w", "mp4") as target:
        track = None
        for repeat in range(repeats):
            with av.open(io.BytesIO(stretch)) as source:
                original = source.streams.video[0]
                track = track or target.add_stream_from_template(original)
                for packet in filter(lambda packet: packet.size, source.demux(original)):
                    packet.pts = packet.dts = packet.pts + repeat * original.duration
                    packet.stream = track
                    target.mux(packet)
    return whole.getvalue()


def _marked(picture, number):
    """With a patch that differs for each number, also after scaling and compression."""
    marked, side = picture.copy(), picture.width // 8
    patch = Image.frombytes("RGB", (4, 4), random.Random(number).randbytes(48))
    marked.paste(patch.resize((side, side)))
    return tinted(marked, number)


class WrongAnswerError(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise WrongAnswerError(complaint)


def events(response):
    require(response.status == 200, f"status {response.status}")
    return (line[6:].strip() for line in response if line.startswith(b"data: "))


def ask(server, body, stream=False):
    """Checks the answer, and gives the number of whole KV pages that it newly filled."""
    answers = body.get("n", 1)
    if stream:
        fields = {"stream": True, "stream_options": {"include_usage": True}}
        with closing(server.open(CHAT, body | fields)) as connection:
            *chunks, last, done = events(connection.getresponse())
        require(done == b"[DONE]" and b'"usage"' in last, f"the stream ended with {last[:200]}")
        choices, usage = [json.loads(c)["choices"][0] for c in chunks], json.loads(last)["usage"]
        text = "".join(choice["delta"].get("content", "") for choice in choices)
        # Each answer's first chunk holds only the role.
        require(len(chunks) == answers + usage["completion_tokens"], "the stream lost a token")
    else:
        response = server.call(CHAT, body)
        require(response.status == 200, f"status {response.status}: {response.text[:200]}")
        choices, usage = response.json["choices"], response.json["usage"]
        text = choices[0]["message"]["content"]
    require(sum(bool(c["finish_reason"]) for c in choices) == answers, "an answer did not finish")
    require(answers <= usage["completion_tokens"] <= answers * body["max_tokens"], "a wrong length")
    if "response_format" in body:
        require(json.loads(text) in ({"real": True}, {"real": False}), f"off its schema: {text}")
    computed = usage["prompt_tokens"] + usage["completion_tokens"] // answers - 1
    computed -= usage["prompt_tokens_details"]["cached_tokens"]
    return computed // PAGE_TOKENS


def be_refused(server, body):
    response = server.call(CHAT, body)
    require(response.status in (400, 404), f"status {response.status}")
    require(response.json["error"]["message"], "the refusal gives no reason")


def drop(server, body, moment):
    """Asks for an answer without end, so a request that outlives its client is noticed."""
    data = json.dumps(body | ENDLESS | {"stream": moment == "streaming"}).encode()
    sent = data[: len(data) // 2] if moment == "sending" else data
    with closing(server.open(CHAT, sent, {"Content-Length": str(len(data))})) as connection:
        if moment == "streaming":
            with connection.getresponse() as response:
                require(next(events(response), None), "the stream is empty")
        else:
            time.sleep(0.2)


class Soak:
    def __init__(self, server, bodies, plan):
        self.server, self.bodies, self.plan = server, bodies, plan
        self.passed = True

    def check(self, holds, claim):
        print(f"{'ok' if holds else 'FAILED':8}{claim}", flush=True)
        self.passed &= bool(holds)

    def run(self, count, clients):
        ask(self.server, self.bodies.schema(count))
        be_refused(self.server, self.bodies.damaged_video(count))
        baseline = self.server.metric("process_resident_memory_bytes") - self.plan.weights

        roles = [{0: "malformed", 1: "dropped"}.get(n % 10, "good") for n in range(count)]
        started = time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            outcomes = list(pool.map(self._request, range(count), roles))
        print(f"{count:,} requests from {clients} clients in {time.monotonic() - started:.0f} s")

        self._check_answers(roles, outcomes)
        self._check_rest(roles.count("dropped"))
        self._check_memory(baseline, outcomes)
        self._check_stall(count + 1)
        self._check_start(count + 2)
        self._check_stop(count + 4)

    def _request(self, number, role):
        """One request, and after every tenth a sample of the server's memory."""
        choose = random.Random(number)
        try:
            if role == "malformed":
                be_refused(self.server, self.bodies.malformed(number))
                return self._sample()
            shares = GOOD if role == "good" else DROPPED
            [kind] = choose.choices(list(shares), shares.values())
            body = getattr(self.bodies, kind)(number)
            if role == "good":
                started = time.monotonic()
                pages = ask(self.server, body, stream=choose.random() < 0.5)
                return {"pages": pages, kind: time.monotonic() - started}
            moment = choose.choice(["sending", "waiting", "streaming"])
            drop(self.server, body, "waiting" if kind == "long_video" else moment)
        except (WrongAnswerError, OSError, http.client.HTTPException, ValueError) as error:
            return {"fault": f"{type(error).__name__}: {error}"}
        return {}

    def _sample(self):
        return {
            "resident": self.server.metric("process_resident_memory_bytes"),
            "encoder": self.server.metric("inlaid_encoder_cache_bytes"),
            "media": self.server.metric("inlaid_media_cache_bytes"),
        }

    def _check_answers(self, roles, outcomes):
        for role, fate in ("good", "answered"), ("malformed", "refused"), ("dropped", "dropped"):
            own = [outcome for r, outcome in zip(roles, outcomes, strict=True) if r == role]
            faults = Counter(outcome["fault"] for outcome in own if "fault" in outcome)
            self.check(not faults, f"{role}: {len(own) - faults.total():,} of {len(own):,} {fate}")
            for fault, times in faults.most_common(5):
                print(f"{'':10}{times} x {fault}")
        for kind in GOOD:
            if waits := [outcome[kind] for outcome in outcomes if kind in outcome]:
                middle = statistics.median(waits)
                print(f"{'':8}{kind}: {middle:.1f} s in the median, {max(waits):.1f} s at most")

    def _check_rest(self, dropped):
        metric = self.server.metric
        gauges = "inlaid_requests_in_flight", "inlaid_running", "inlaid_waiting"
        deadline = time.monotonic() + SETTLE_SECONDS
        while (busy := max(map(metric, gauges))) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.check(not busy, f"{busy:.0f} requests are still under way")
        counted = partial(metric, "inlaid_requests_total")
        left, failed = counted(status="499"), counted(status="500") + counted(status="503")
        self.check(left == dropped, f"the server saw {left:.0f} clients leave")
        self.check(not failed, f"{failed:.0f} answers had a 5xx status")
        free, pages = metric("inlaid_kv_pages_free"), metric("inlaid_kv_pages")
        self.check(free == pages, f"{free:.0f} of {pages:.0f} KV pages are free")

    def _check_memory(self, baseline, outcomes):
        def readings(name, start=0, end=4):
            quarters = outcomes[len(outcomes) * start // 4 : len(outcomes) * end // 4]
            return [outcome[name] for outcome in quarters if name in outcome]

        plan = self.plan
        fills = {
            "KV": min(1, sum(readings("pages", end=2)) / plan.pages),
            "encoder": max(readings("encoder", end=2)) / plan.encoder_cache,
            "media": max(readings("media", end=2)) / plan.media_cache,
        }
        for cache, fill in fills.items():
            self.check(fill >= FULL, f"the {cache} cache was {fill:.0%} full by half-time")
        levels = [statistics.median(readings("resident", q, q + 1)) for q in range(4)]
        self.check(
            levels[3] <= levels[2] * (1 + MAX_GROWTH),
            f"resident memory by quarter: {', '.join(map(format_size, levels))}",
        )
        self.check(
            levels[3] <= baseline + plan.total,
            f"the bound is {format_size(baseline + plan.total)}: {format_size(baseline)} of "
            f"baseline and {format_size(plan.total)} of plan; "
            f"the highest sample was {format_size(max(readings('resident')))}",
        )

    def _check_stall(self, number):
        server, photo = self.server, self.bodies.photo(number)
        encodes = server.metric("inlaid_encodes_total")
        endless = self.bodies.text(number) | ENDLESS | {"stream": True}
        with closing(server.open(CHAT, endless)) as connection, ThreadPoolExecutor(1) as pool:
            stream = events(connection.getresponse())
            answer, times = pool.submit(ask, server, photo), [time.monotonic()]
            for _ in stream:
                times.append(time.monotonic())
                if answer.done():
                    break
            require(answer.done(), "the stream ended before the photo was answered")
            answer.result()
        tiles = server.metric("inlaid_encodes_total") - encodes
        stall = max(later - earlier for earlier, later in pairwise(times))
        self.check(
            tiles >= PHOTO_TILES, f"a photo of {tiles:.0f} tiles took {times[-1] - times[0]:.1f} s"
        )
        self.check(
            stall <= MAX_STALL_SECONDS, f"a stream beside it stalled for at most {stall:.3f} s"
        )

    def _check_start(self, number):
        server = self.server
        with closing(server.open(CHAT, self.bodies.many_answers(number) | ENDLESS)):
            until(lambda: server.metric("inlaid_running") == 64)
            time.sleep(2)
            started = time.monotonic()
            ask(server, self.bodies.text(number + 1) | {"max_tokens": 1})
            wait = time.monotonic() - started
        self.check(wait <= MAX_START_SECONDS, f"beside 64 answers, another began in {wait:.2f} s")

    def _check_stop(self, number):
        server, process = self.server, psutil.Process(self.server.process.pid)
        with ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(closing(server.open(CHAT, self.bodies.long_video(number))))
            time.sleep(3)
            require(process.cpu_percent(0.2) > 50, "the long videos are not being decoded")
        left = time.monotonic()
        until(lambda: process.cpu_percent(0.1) < 20, PATIENCE_SECONDS)
        busy = time.monotonic() - left
        self.check(busy <= MAX_STOP_SECONDS, f"four abandoned videos stopped in {busy:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", type=Path)
    parser.add_argument("video", type=Path)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--memory", default="585MiB", help="a budget with room for 64 answers")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=1200, help="fail after this long")
    args = parser.parse_args()
    if args.requests < 40:
        parser.error("each quarter needs a sample, so --requests must be 40 or more")

    bodies = Bodies(args.photo, args.video)
    plan = EngineConfig(args.model, device="cpu", memory=args.memory).plan
    flags = "--device=cpu", f"--memory={args.memory}"
    with tempfile.TemporaryDirectory() as logs, serving(Path(logs), args.model, *flags) as server:
        # Without the server, every client fails at once.
        time_limit = threading.Timer(args.seconds, server.process.kill)
        time_limit.start()
        server.patience = PATIENCE_SECONDS
        soak = Soak(server, bodies, plan)
        try:
            soak.run(args.requests, args.clients)
        except (WrongAnswerError, OSError, http.client.HTTPException) as error:
            cause = "time ran out" if time_limit.finished.is_set() else repr(error)
            soak.check(False, f"the run broke off: {cause}; the log ends:\n{server.log[-2000:]}")
        finally:
            time_limit.cancel()
    sys.exit(0 if soak.passed else 1)


if __name__ == "__main__":
    main()
