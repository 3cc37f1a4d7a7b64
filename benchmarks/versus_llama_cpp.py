"""Prefill and decode speed of a text model, beside llama.cpp and its forks on GGUFs of the same.

    python -m benchmarks.versus_llama_cpp MODEL --precision int8 --depth 4096 \\
        --peer llama.cpp "build/bin/llama-bench -m model-q8_0.gguf" \\
        --peer ik_llama.cpp "ik/build/bin/llama-bench -m model-q8_0.gguf -rtr 1 -fa 1"

They take turns. A peer is timed by its own llama-bench, which leaves out sampling. Inlaid is timed
through its public interface, with drafts off. All get random tokens, so that no cache can answer.
"""

import argparse
import os
import random
import re
import resource
import shlex
import subprocess
import sys
import time
from collections import defaultdict

from benchmarks.race import report
from benchmarks.race.loads import DECODE, DEEP_DECODE, PREFILL
from inlaid import Engine
from inlaid.config import EngineConfig


def inlaid_rates(engine, args):
    def timings(prompt, new):
        tokens = random.choices(range(1000, 30_000), k=prompt)
        return engine.generate(tokens, max_tokens=new + 1, temperature=0, ignore_eos=True).timings

    def decode(depth):
        took = timings(depth, args.tokens)
        return args.tokens / (took["total"] - took["first_token"])

    rates = {PREFILL: args.prompt / timings(args.prompt, 0)["total"], DECODE: decode(1)}
    return rates | ({DEEP_DECODE: decode(args.depth)} if args.depth else {})


def peer_rates(command, args):
    def bench(options):
        words = shlex.split(f"{command} -t {args.threads} -r 1 -o json {options}")
        printed = subprocess.run(words, capture_output=True, check=True, text=True).stdout
        # ik_llama.cpp prints other lines among its JSON.
        return [float(rate) for rate in re.findall(r'"avg_ts": ([\d.]+)', printed)]

    rates = dict(zip((PREFILL, DECODE), bench(f"-p {args.prompt} -n {args.tokens}"), strict=True))
    if args.depth:
        usage = subprocess.run([*shlex.split(command), "--help"], capture_output=True, text=True)
        upstream, fork = f"-n {args.tokens} -d {args.depth}", f"-n 0 -gp {args.depth},{args.tokens}"
        (rates[DEEP_DECODE],) = bench(f"-p 0 {upstream if '--n-depth' in usage.stdout else fork}")
    return rates


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def started(args):
    """An engine that has given its first token. A second start finds the weight cache written."""
    options = {"device": "cpu", "precision": args.precision}
    weights, runtime = EngineConfig(args.model, **options).plan.weights / 1e6, peak_megabytes()
    start = time.perf_counter()
    engine = Engine(args.model, threads=args.threads, speculate=False, **options)
    engine.generate([1000], max_tokens=1)
    seconds, loading = time.perf_counter() - start, peak_megabytes() - runtime
    print(
        f"The first token comes after {seconds:.1f} s. Loading peaks at {loading:.0f} MB: "
        f"{loading / weights:.2f} times the weights' {weights:.0f} MB"
    )
    return engine


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--tokens", type=int, default=32, help="tokens to decode")
    parser.add_argument("--depth", type=int, help="also decode after this many tokens")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    results = defaultdict(lambda: defaultdict(list))

    def record(name, rates):
        print(f"{name}: {rates}", file=sys.stderr)
        for figure, rate in rates.items():
            results[figure][name].append(rate)

    with started(args) as engine:
        engine.generate([1000] * 64, max_tokens=4, ignore_eos=True)  # llama-bench warms up too.
        for _ in range(args.rounds):
            record(report.OURS, inlaid_rates(engine, args))
            for name, command in args.peer:
                record(name, peer_rates(command, args))
    print(report.table(results))


if __name__ == "__main__":
    main()
