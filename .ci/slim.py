#!/usr/bin/env python3
"""Installs inlaid-slim in a new environment outside the checkout, and uses it on real weights.

Needs espeak-ng. An argument replaces ./slim as what pip installs, such as a git URL or a
wheel's absolute path.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).resolve().parents[1]
MAX_MEGABYTES = 400
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
QUESTION |= {"max_tokens": 24, "temperature": 0}
DRAW = """
from PIL import Image
for colour in "red", "green", "blue":
    Image.new("RGB", (256, 256), colour).save(f"pictures/{colour}.png")
"""


def run(*command):
    print("$", *command, flush=True)
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output, end="", flush=True)
    return output


def megabytes_on_disk(folder):
    return sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / 1e6


def check_install(folder, requirement):
    empty = megabytes_on_disk(folder)
    run("pip", "install", "--quiet", requirement)
    added = megabytes_on_disk(folder) - empty
    print(f"It added {added:.0f} MB to the {empty:.0f} MB of an empty environment.")
    assert added < MAX_MEGABYTES
    has_torch = "from importlib.util import find_spec; print(bool(find_spec('torch')))"
    assert run("python", "-c", has_torch) == "False\n"
    assert run("inlaid", "--version").startswith("inlaid ")
    run("inlaid", "info")


def check_ask():
    assert "16.75" in run("inlaid", "ask", "What is the total?", ROOT / "examples/receipt.jpg")


def check_serve():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, headers = f"http://127.0.0.1:{port}/v1", {"Content-Type": "application/json"}
    request = Request(f"{url}/chat/completions", json.dumps(QUESTION).encode(), headers)
    opener, deadline = build_opener(ProxyHandler({})), time.monotonic() + 300
    with subprocess.Popen(["inlaid", "serve", "--port", str(port)]) as server:
        try:
            while not responds(opener, f"{url}/models"):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            check_answer(json.load(opener.open(request, timeout=300)))
        finally:
            server.terminate()


def responds(opener, url):
    try:
        opener.open(url, timeout=300).close()
    except OSError:
        return False
    return True


def check_answer(completion):
    print(answer := completion["choices"][0]["message"]["content"])
    assert "Paris" in answer


def check_search():
    Path("pictures").mkdir()
    run("python", "-c", DRAW)
    best, *_ = run(
        "inlaid", "search", "the colour green", "pictures", "--index", "index"
    ).splitlines()
    assert best.endswith("green.png")


def check_transcribe():
    run("espeak-ng", "-s", "150", "-v", "en-us", "-w", "talk.wav", "Please open the window.")
    assert "open the window" in run("inlaid", "transcribe", "talk.wav").lower()


def check_batch():
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": QUESTION}
    Path("requests.jsonl").write_text(json.dumps(line) + "\n")
    run("inlaid", "batch", "requests.jsonl", "--out", "results.jsonl")
    check_answer(json.loads(Path("results.jsonl").read_text())["response"]["body"])


def main(requirement=ROOT / "slim"):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "venv")
        venv.create(folder, with_pip=True, symlinks=True)
        os.environ.pop("PYTHONPATH", None)
        os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        os.chdir(scratch)
        check_install(folder, requirement)
        for check in (check_ask, check_serve, check_search, check_transcribe, check_batch):
            check()


if __name__ == "__main__":
    main(*sys.argv[1:])
