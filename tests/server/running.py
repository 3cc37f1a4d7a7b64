"""A real server process on loopback."""

import base64
import http.client
import io
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.patience = 120
        found = until(lambda: re.search(r"at (http://.*:(\d+))", self.log) or process.poll())
        assert process.poll() is None, self.log
        self.url, self.port = found[1], int(found[2])

    @property
    def log(self):
        return self._log_path.read_text()

    def open(self, path, body=None, headers=()):
        """A connection on which the request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.patience)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        method = "GET" if body is None else "POST"
        connection.request(
            method, path, data, {"Content-Type": "application/json", **dict(headers)}
        )
        return connection

    def call(self, path, body=None, headers=()):
        connection = self.open(path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        if response.headers.get_content_type() == "application/json":
            response.json = json.loads(response.text)
        return response

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.call("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def serving(folder, *arguments):
    log_path = folder / "server.log"
    command = [sys.executable, "-m", "inlaid", "serve", "--port", "0", *map(str, arguments)]
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield Server(process, log_path)
        finally:
            process.kill()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(data, media_type="application/octet-stream"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def asking(*content, **fields):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 4} | fields


def part(kind, url, **options):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **options}}
