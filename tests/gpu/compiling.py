"""Run as a program: compiles what the ops would launch at real sizes, for GPUs that need not be
there, and prints each kernel's name and its bytes of shared memory."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from inlaid.ops import DeltaRule, Experts, Heads, Matrix, Norm, Rotation
from inlaid.ops.gpu import GpuOps
from tests.ops.helpers import layout_of


def compile_for(architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps kernels by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)


def compile_only(kernel, grid):
    def run(*arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        assert compiled.asm["cubin"]
        print(compiled.name, compiled.metadata.shared)

    return run


def attention(ops, precision, size, rows, turns=False, **options):
    cache, layout = ops.new_cache(Heads(2, size, precision), 4), layout_of(ops, [rows], [99], [[0]])
    q, k, v = torch.zeros(rows, 12 * size).split([8 * size, 2 * size, 2 * size], dim=1)
    rotation = Rotation(*torch.zeros(2, rows, size // 2)) if turns else None
    ops.write_cache(q, k, v, cache, layout, rotation=rotation)
    ops.attend(q, cache, layout, scale=0.1, **options)


def experts(ops, precision, rows, **rule):
    up = ops.pack(Matrix(256, 256, precision, gated=True), [torch.zeros(512, 256)])
    down = ops.pack(Matrix(256, 256, precision), [torch.zeros(256, 256)])
    bank = Experts([up] * 66, [down] * 66, chosen=6, **rule)
    ops.experts(torch.zeros(rows, 256), torch.zeros(rows, 66), bank)


def delta_rule(ops):
    """At the sizes of Qwen3.5-9B."""
    norm = Norm(torch.zeros(128), None, 1e-6, centered=False)
    rule = DeltaRule(16, 128, torch.zeros(4, 8192), torch.zeros(32), norm)
    x, gates, slots = torch.zeros(2, 12288), torch.zeros(2, 64), torch.zeros(2, 2).long()
    ops.delta_rule(x, gates, rule, ops.new_slots(2, rule.state_floats), slots)


def main():
    triton.JITFunction.__getitem__ = compile_only
    ops = GpuOps(torch.device("cpu"))
    for architecture in map(int, sys.argv[1:]):
        compile_for(architecture)
        attention(ops, "bf16", 128, 1, turns=True)
        attention(ops, "bf16", 128, 99, window=9, bias=torch.zeros(99, 72), gain=torch.ones(99, 1))
        attention(ops, "fp32", 72, 2, causal=False)
        experts(ops, "bf16", 700, scores="sigmoid", shared=2, bias=torch.zeros(64))
        experts(ops, "fp32", 1)
        experts(ops, "int8", 1)
        delta_rule(ops)
        x, layout = torch.zeros(1, 256), layout_of(ops, [1], [1], [[0]])
        ops.convolve(x, torch.zeros(4, 256), ops.new_state(1, 4, 256), layout)


if __name__ == "__main__":
    main()
