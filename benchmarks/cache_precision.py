"""What each precision of the decoder's cache costs in agreement, as the context grows.

    python -m benchmarks.cache_precision MODEL document.txt --tokens 4096

The model reads the document, first with fp32 weights and an fp32 cache. KL from that is the mean
over every fourth token of each stretch of the context, each over the whole vocabulary.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np

from inlaid.config import EngineConfig
from inlaid.execution.executor import ModelExecutor, Places, Step
from inlaid.ops import pages_for
from inlaid.prompt import Tokenizer

STEP, STRIDE = 256, 4
PAIRS = [
    "fp32:bf16",
    "fp32:int16",
    "fp32:int8",
    "int8:int16",
    "int8:int8",
    "int4:int16",
    "int4:int8",
]


def read(name, precision, cache, token_ids, threads):
    """For each step, the log-probabilities after every `STRIDE` tokens."""
    model = EngineConfig(name, precision, "cpu", threads, kv_precision=cache).load()
    decoder, ops, pages = model.decoder, model.ops, range(pages_for(len(token_ids)))
    executor = ModelExecutor(model, len(pages), 0)
    for start in range(0, len(token_ids), STEP):
        ids = token_ids[start : start + STEP]
        positions = start + np.arange(len(ids))[:, None]
        step = Step(
            "logits",
            "",
            decoder.embed(ops.upload(ids)),
            Places([len(ids)], [start + len(ids)], [pages]),
            positional=tuple(map(ops.upload, decoder.config.positional(positions))),
            outputs=ops.upload(np.arange(STRIDE - 1, len(ids), STRIDE)),
        )
        logits = ops.download(executor.run(step))
        logits = logits - logits.max(1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(1, keepdims=True))
    executor.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("document", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--pairs", nargs="*", default=PAIRS, metavar="WEIGHTS:CACHE")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    tokenizer = Tokenizer(EngineConfig(args.model).checkpoint)
    token_ids = np.array(tokenizer.encode(args.document.read_text())[: args.tokens])
    bounds = [*(n for n in (0, 512, 2048, 4096) if n < len(token_ids)), len(token_ids)]
    stretches = list(pairwise(bounds))

    expected = list(read(args.model, "fp32", "fp32", token_ids, args.threads))
    print("| Weights | Cache |", *(f"{a:,} to {b:,} |" for a, b in stretches))
    print("|---" * (2 + len(stretches)) + "|")
    for precision, cache in (pair.split(":") for pair in args.pairs):
        steps = zip(
            expected, read(args.model, precision, cache, token_ids, args.threads), strict=True
        )
        each = np.concatenate([(np.exp(a) * (a - b)).sum(1, dtype=float) for a, b in steps])
        means = (each[a // STRIDE : b // STRIDE].mean() for a, b in stretches)
        print(f"| {precision} | {cache} |", *(f"{mean:.6f} |" for mean in means), flush=True)


if __name__ == "__main__":
    main()
