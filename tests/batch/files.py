"""Files of requests and results, and the command as a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
COMMAND = "batch", "in.jsonl", "--out", "out.jsonl"


def line(custom_id, url=CHAT, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def question(custom_id, content=None, **body):
    messages = [{"role": "user", "content": content or f"Is {custom_id} there?"}]
    return line(custom_id, **{"messages": messages, "max_tokens": 4} | body)


def write(*lines):
    Path("in.jsonl").write_text("".join(f"{text}\n" for text in lines), "utf-8")


def rows():
    """In the order of their lines."""
    found = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    return sorted(found, key=lambda row: row["line"])


def written():
    return Path("out.jsonl").read_bytes().count(b"\n") if Path("out.jsonl").exists() else 0


def text_of(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]


@contextmanager
def running(model, *arguments):
    """On one core. Nothing that it started outlives the test."""
    command = [sys.executable, "-m", "inlaid", *COMMAND, "-m", model, "--device=cpu", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for started in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        started.kill()
