"""What sampling costs: the speed of concurrent streams under each setting, over greedy ones.

    python -m benchmarks.sampling

The settings alternate within each round, and a ratio is the median of the rounds. Drafts are off.
"""

import argparse
import asyncio
import random
import statistics
import time

from inlaid import AsyncEngine

USUAL = {"temperature": 0.7, "top_p": 0.9}
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature 0.7, top-p 0.9": USUAL,
    "the same, with top-k 40": USUAL | {"top_k": 40},
    "the same, with penalties": USUAL | {"repetition_penalty": 1.1, "presence_penalty": 0.5},
    "the same, with 5 logprobs": USUAL | {"top_logprobs": 5},
}
PLAIN = {"top_k": 0, "repetition_penalty": 1, "ignore_eos": True}  # Whatever the checkpoint says.
PROMPT_TOKENS = 4


async def tokens_per_second(engine, streams, tokens, setting):
    prompts = [random.choices(range(100, 1000), k=PROMPT_TOKENS) for _ in range(streams)]
    keywords, start = PLAIN | setting, time.perf_counter()
    await asyncio.gather(*(engine.generate(p, max_tokens=tokens, **keywords) for p in prompts))
    return streams * tokens / (time.perf_counter() - start)


async def main(model, precision, streams, tokens, rounds):
    async with AsyncEngine(model, precision=precision, speculate=False) as engine:
        await tokens_per_second(engine, streams, 4, USUAL)  # Records the decode step.
        figures = [
            [await tokens_per_second(engine, streams, tokens, own) for own in SETTINGS.values()]
            for _ in range(rounds)
        ]
    for column, name in enumerate(SETTINGS):
        speed = statistics.median(row[column] for row in figures)
        ratio = statistics.median(row[column] / row[0] for row in figures)
        print(f"{name:30}{speed:8.1f} tokens/s {ratio:6.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    asyncio.run(main(**vars(parser.parse_args())))
