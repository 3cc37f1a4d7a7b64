"""What `inlaid ask` adds to `import torch`, and what a long context adds to each token.

python -m benchmarks.latency
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time

from benchmarks.kernels import Peaks
from inlaid import Engine
from inlaid.config import EngineConfig
from inlaid.models.defaults import CHAT_MODEL
from inlaid.ops import PAGE_TOKENS

SHORT, LONG, NEW_TOKENS = 32, 8000, 128


def seconds_to_output(*arguments):
    start, command = time.perf_counter(), [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def start_up(model, rounds):
    alone = "-c", "import torch; print(flush=True)"
    ask = "-m", "inlaid", "ask", "-m", model, "--max-tokens", "4", "Name a river."
    times = [(seconds_to_output(*alone), seconds_to_output(*ask)) for _ in range(rounds + 1)]
    torch, ours = map(statistics.median, zip(*times[1:], strict=True))
    print(f"import torch {torch:.2f} s, first token {ours:.2f} s: {ours - torch:.2f} s more")


def long_context(model, rounds, threads):
    def token_seconds(prompt):
        timings = engine.generate(prompt, max_tokens=NEW_TOKENS + 1, ignore_eos=True).timings
        return (timings["total"] - timings["first_token"]) / NEW_TOKENS

    peaks, prompt = Peaks(threads), random.choices(range(1000, 30_000), k=LONG)
    with Engine(model, device="cpu", threads=threads) as engine:
        runs = [
            (token_seconds(prompt[:SHORT]), token_seconds(prompt), peaks.measure("reading"))
            for _ in range(rounds)
        ]
    short, long, reading = map(statistics.median, zip(*runs, strict=True))
    plan = EngineConfig(model, device="cpu").plan
    added = (LONG - SHORT) * plan.kv_cache / (plan.pages * PAGE_TOKENS)
    print(
        f"a token takes {short * 1e3:.2f} ms after {SHORT} and {long * 1e3:.2f} ms after {LONG:,}: "
        f"{(long - short) * 1e3:.2f} ms more, where reading {added / 1e6:.0f} MB of cache "
        f"at the peak takes {added / reading * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    start_up(args.model, args.rounds)
    long_context(args.model, args.rounds, args.threads)
