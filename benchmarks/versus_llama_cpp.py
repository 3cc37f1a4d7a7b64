"""Prefill and decode speed of a text model, beside llama.cpp on a GGUF of the same model.

    python -m benchmarks.versus_llama_cpp MODEL model-q8_0.gguf --llama-bench build/bin/llama-bench

They take turns. llama.cpp is timed by its own llama-bench, which leaves out sampling; Inlaid is
timed through its public interface. Both get random tokens, so that no cache can answer.
"""

import argparse
import json
import os
import random
import resource
import subprocess

from benchmarks.taking_turns import print_ratios
from inlaid import Engine
from inlaid.config import EngineConfig

PROMPT_TOKENS, NEW_TOKENS = 1000, 128


def inlaid_rates(engine):
    def tokens(count):
        return random.choices(range(1000, 30_000), k=count)

    prefill = engine.generate(tokens(PROMPT_TOKENS), max_tokens=1).timings
    decode = engine.generate(tokens(1), max_tokens=NEW_TOKENS + 1, ignore_eos=True).timings
    return PROMPT_TOKENS / prefill["total"], NEW_TOKENS / (decode["total"] - decode["first_token"])


def llama_rates(args):
    sizes = f"-p {PROMPT_TOKENS} -n {NEW_TOKENS} -t {args.threads} -r 1 -o json".split()
    result = subprocess.run(
        [args.llama_bench, "-m", args.gguf, *sizes], capture_output=True, check=True
    )
    return tuple(entry["avg_ts"] for entry in json.loads(result.stdout))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    weights, runtime = EngineConfig(args.model, device="cpu").plan.weights / 1e6, peak_megabytes()
    with Engine(args.model, device="cpu", threads=args.threads, speculate=False) as engine:
        loading = peak_megabytes() - runtime
        print(
            f"Loading peaks at {loading:.0f} MB above the runtime's {runtime:.0f} MB: "
            f"{loading / weights:.2f} times the weights' {weights:.0f} MB"
        )
        inlaid_rates(engine)  # llama-bench warms up too.
        rounds = [(inlaid_rates(engine), llama_rates(args)) for _ in range(args.rounds)]

    names = "prefill, tokens/s", "decode, tokens/s"
    sides = zip(*rounds, strict=True)
    print_ratios("llama.cpp", *([dict(zip(names, r, strict=True)) for r in side] for side in sides))


if __name__ == "__main__":
    main()
