"""Each kernel's speed as a share of this machine's measured peak. It needs a C++ compiler.

    python -m benchmarks.kernels

The shapes are those of SmolVLM-256M. Each figure is the best of several runs, with the peak
measured between them.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from inlaid.ops import BYTES, Experts, Heads, Matrix, pages_for, select_backend
from inlaid.ops.memory import untouched_words

ROOT = Path(__file__).parents[1]
STREAM_BYTES = 256 << 20  # Well past any cache.
RUNS = 7


class Peaks:
    def __init__(self, threads):
        with tempfile.TemporaryDirectory() as folder:
            built, source = Path(folder, "peak.so"), ROOT / "benchmarks/peak.cpp"
            flags = "-std=c++20 -O2 -march=native -fopenmp -shared -fPIC -DINLAID_ISA=host".split()  # noqa: SIM905
            subprocess.run(["c++", *flags, "-I", ROOT / "csrc", source, "-o", built], check=True)
            self.library = ctypes.CDLL(built)
        self.threads, self.words = threads, untouched_words(STREAM_BYTES // 4)
        self.words.fill(1)

    def measure(self, limit):
        function = self.library[f"peak_{limit}"]
        function.restype = ctypes.c_double
        address, count = ctypes.c_void_p(self.words.ctypes.data), ctypes.c_long(len(self.words))
        return function(self.threads, *((address, count) if limit == "reading" else ()))


def packed(ops, outputs, inputs, precision, gated=False):
    weights = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    return ops.pack(Matrix(outputs, inputs, precision, gated), [weights])


def filled_cache(ops, heads, tokens):
    cache, x = ops.new_cache(heads, pages_for(tokens)), torch.randn(tokens, heads.number * 64)
    ops.write_cache(None, x, x, cache, layout(ops, tokens, tokens))
    return cache


def layout(ops, rows, tokens):
    made = ops.new_metadata()
    made.assign([rows], [tokens], [list(range(pages_for(tokens)))])
    return made


# Each of these gives a call, and the operations that it does or the bytes that it reads.


def linear(ops, precision):
    x, matrix = torch.randn(1024, 768), packed(ops, 2304, 768, precision)
    return partial(ops.linear, x, matrix), 2 * 1024 * 768 * 2304


def mlp(ops):
    x, up, down = (
        torch.randn(1024, 768),
        packed(ops, 3072, 768, "int8"),
        packed(ops, 768, 3072, "int8"),
    )
    return partial(ops.mlp, x, up, down, activation="gelu_tanh", residual=x), 4 * 1024 * 768 * 3072


def experts(ops):
    """Granite's: 8 of 32."""
    up = [packed(ops, 512, 1024, "int8", gated=True) for _ in range(32)]
    down = [packed(ops, 1024, 512, "int8") for _ in range(32)]
    call = partial(ops.experts, torch.randn(512, 1024), torch.randn(512, 32), Experts(up, down, 8))
    return call, 2 * 512 * 8 * 3 * 512 * 1024


def encoder_attention(ops):
    cache, q = filled_cache(ops, Heads(12, 64, "bf16"), 1024), torch.randn(1024, 768)
    whole, rows = layout(ops, 1, 1024), layout(ops, 1024, 1024)

    def call():
        ops.attend(q, ops.compact(cache, whole), rows, scale=0.125, causal=False)

    return call, 4 * 1024 * 1024 * 768


def causal_attention(ops, precision):
    cache, q = filled_cache(ops, Heads(3, 64, precision), 1024), torch.randn(1024, 576)
    return partial(ops.attend, q, cache, layout(ops, 1024, 1024), scale=0.125), 2 * 1024**2 * 576


def decode_linear(ops, precision):
    x, size = torch.randn(1, 576), 3072 * 576 * BYTES[precision]
    matrices = [packed(ops, 1536, 576, precision, True) for _ in range(int(STREAM_BYTES // size))]
    return ops.record(lambda: [ops.linear(x, m) for m in matrices][-1]), len(matrices) * size


def decode_attention(ops, precision):
    heads, q, last = Heads(3, 64, precision), torch.randn(1, 576), layout(ops, 1, 8000)
    size = pages_for(8000) * heads.page_bytes
    caches = [filled_cache(ops, heads, 8000) for _ in range(STREAM_BYTES // size)]
    call = ops.record(lambda: [ops.attend(q, cache, last, scale=0.125) for cache in caches][-1])
    return call, len(caches) * size


CASES = {
    "Linear, int8": ("int8", partial(linear, precision="int8")),
    "Linear, int4": ("int8", partial(linear, precision="int4")),
    "Linear, int16": ("int16", partial(linear, precision="int16")),
    "Linear, bf16": ("bf16", partial(linear, precision="bf16")),
    "Linear, fp32": ("fp32", partial(linear, precision="fp32")),
    "MLP with GELU, int8": ("int8", mlp),
    "Experts, int8": ("int8", experts),
    "Encoder attention, int8": ("int8", encoder_attention),
    "Prefill attention, int16": ("int16", partial(causal_attention, precision="int16")),
    "Prefill attention, bf16": ("bf16", partial(causal_attention, precision="bf16")),
    "Decode linear, int8": ("reading", partial(decode_linear, precision="int8")),
    "Decode linear, int4": ("reading", partial(decode_linear, precision="int4")),
    "Decode attention, int8": ("reading", partial(decode_attention, precision="int8")),
    "Decode attention, int16": ("reading", partial(decode_attention, precision="int16")),
    "Decode attention, bf16": ("reading", partial(decode_attention, precision="bf16")),
}


def table(threads, only=""):
    peaks, lines = Peaks(threads), ["| Kernel | Speed | Peak | Share |", "|---|---|---|---|"]
    for name, (limit, prepare) in CASES.items():
        if only not in name:
            continue
        (call, work), speed, peak = prepare(select_backend("cpu", threads).with_tensors()), 0, 0
        for _ in range(RUNS):
            peak = max(peak, peaks.measure(limit))
            for _ in range(3):
                start = time.perf_counter()
                call()
                speed = max(speed, work / (time.perf_counter() - start))
        unit = "GB/s" if limit == "reading" else "GOP/s"
        lines.append(
            f"| {name} | {speed / 1e9:,.0f} {unit} | {peak / 1e9:,.0f} | {speed / peak:.0%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--only", default="", help="part of a kernel's name")
    print(table(**vars(parser.parse_args())))
