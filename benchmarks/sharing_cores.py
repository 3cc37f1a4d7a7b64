"""How two processes fare on the same cores, each with a thread for every core.

    python -m benchmarks.sharing_cores

Each answers a question alone, and then both do at once. At best the two together make as many
tokens a second as one alone; threads that spin for each other make far fewer.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from inlaid import Engine

ROUNDS, TOKENS = 5, 200


@cache
def loaded(model, threads):
    return Engine(model, threads=threads, speculate=False)


def answer(model, threads):
    loaded(model, threads).chat("Tell me a story.", max_tokens=TOKENS, ignore_eos=True)


def tokens_per_second(processes, *arguments):
    start = time.perf_counter()
    for call in [process.submit(answer, *arguments) for process in processes]:
        call.result()
    return len(processes) * TOKENS / (time.perf_counter() - start)


def main(model, threads):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        cases = {"One process": [first], "Two processes, in all": [first, second]}
        tokens_per_second([first, second], model, threads)  # Loads the model.
        rounds = [
            [tokens_per_second(processes, model, threads) for processes in cases.values()]
            for _ in range(ROUNDS)
        ]
    for name, speeds in zip(cases, zip(*rounds, strict=True), strict=True):
        spread = f"{min(speeds):.1f} to {max(speeds):.1f}"
        print(f"{name:24}{statistics.median(speeds):7.1f} tokens/s ({spread})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, help="in each process; by default, one a core")
    main(**vars(parser.parse_args()))
