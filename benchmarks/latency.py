"""How soon `inlaid ask` prints its first token, and what a long context adds to each token.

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


def seconds_to_output(*command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def start_up(model, rounds, release):
    """The first round only warms the file cache."""
    ask = "-m", "inlaid", "ask", "-m", model, "--max-tokens", "4", "Name a river."
    pythons = [sys.executable, *filter(None, [release])]
    times = [[seconds_to_output(python, *ask) for python in pythons] for _ in range(rounds + 1)][1:]
    print(f"the first token comes after {statistics.median(own[0] for own in times):.2f} s")
    if release:
        ratios = [ours / theirs for ours, theirs in times]
        print(
            f"that is {statistics.median(ratios):.2f} of the other release's time "
            f"({min(ratios):.2f} to {max(ratios):.2f} by round)"
        )


def long_context(model, rounds, threads):
    def token_seconds(prompt):
        timings = engine.generate(prompt, max_tokens=NEW_TOKENS + 1, ignore_eos=True).timings
        return (timings["total"] - timings["first_token"]) / NEW_TOKENS

    peaks, prompt = Peaks(threads), random.choices(range(1000, 30_000), k=LONG)
    with Engine(model, device="cpu", threads=threads, speculate=False) as engine:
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
    parser.add_argument("--release", metavar="PYTHON", help="has another release of Inlaid")
    args = parser.parse_args()
    start_up(args.model, args.rounds, args.release)
    long_context(args.model, args.rounds, args.threads)
