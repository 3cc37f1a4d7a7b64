"""Each format as its definition has it, a value at a time.

A writer draws what a layer of that size stores, and returns those tensors with the weights that
they stand for.
"""

import json
from itertools import product

import numpy as np
import torch


def uniform(*shape, around):
    return (torch.rand(shape) + 0.5) * around


def words(fields, bits):
    """Packs the last axis, the first field lowest."""
    per_word = 32 // bits
    packed = np.zeros((*fields.shape[:-1], -(-fields.shape[-1] // per_word)), np.uint32)
    for i in range(fields.shape[-1]):
        packed[..., i // per_word] |= (
            fields[..., i].numpy().astype(np.uint32) << i % per_word * bits
        )
    return torch.from_numpy(packed.view(np.int32))


def fp8(outputs, inputs, block, suffix="_scale", shape=None):
    rows, columns = block[0] or outputs, block[1] or inputs
    values = (torch.randn(outputs, inputs) * 50).to(torch.float8_e4m3fn)
    scales = uniform(-(-outputs // rows), -(-inputs // columns), around=0.002)
    weights = values.float()
    for i, j in product(*map(range, scales.shape)):
        weights[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns] *= scales[i, j]
    stored = {"weight": values, f"weight{suffix}": scales if shape is None else scales.view(shape)}
    return stored | {"input_scale": torch.tensor(0.3)}, weights


def int8(outputs, inputs, asymmetric):
    """Static W8A8 of compressed-tensors. Its inputs have a zero point; its weights may have."""
    values = torch.randint(-100, 100, (outputs, inputs), dtype=torch.int8)
    scales, zeros = uniform(outputs, 1, around=0.002), torch.randint(-20, 20, (outputs, 1))
    stored = {
        "weight": values,
        "weight_scale": scales,
        "input_scale": torch.tensor([0.3]),
        "input_zero_point": torch.tensor([-5], dtype=torch.int8),
    }
    if not asymmetric:
        return stored, values * scales
    return stored | {"weight_zero_point": zeros.to(torch.int8)}, (values - zeros) * scales


def _grouped(outputs, inputs, bits, size, shuffled=False):
    group_of = torch.arange(inputs) // size
    group_of = group_of[np.random.default_rng(0).permutation(inputs)] if shuffled else group_of
    groups, middle = -(-inputs // size), 1 << bits - 1
    codes = torch.randint(2 * middle, (outputs, inputs))
    zeros = torch.randint(middle - 1, middle + 1, (outputs, groups))
    return codes, zeros, uniform(outputs, groups, around=0.2 / middle).half(), group_of


def _decoded(codes, zeros, scales, group_of):
    columns = [(codes[:, i] - zeros[:, g]) * scales[:, g].float() for i, g in enumerate(group_of)]
    return torch.stack(columns, dim=1)


def gptq(outputs, inputs, bits=4, shuffled=False, less=1):
    codes, zeros, scales, group_of = drawn = _grouped(outputs, inputs, bits, 32, shuffled)
    stored = {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - less, bits),
        "scales": scales.T,
        "g_idx": group_of.int(),
        "bias": torch.zeros(outputs),
    }
    return stored, _decoded(*drawn)


def awq(outputs, inputs):
    def woven(x):
        return words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zeros, scales, _ = drawn = _grouped(outputs, inputs, 4, 32)
    return {"qweight": woven(codes), "qzeros": woven(zeros), "scales": scales.T}, _decoded(*drawn)


def pack_quantized(outputs, inputs, symmetric, bits=4, size=32):
    codes, zeros, scales, group_of = _grouped(outputs, inputs, bits, size)
    stored = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor([outputs, inputs]),
    }
    if symmetric:
        zeros[:] = 1 << bits - 1
    else:
        stored["weight_zero_point"] = words(zeros.T, bits).T
    return stored, _decoded(codes, zeros, scales, group_of)


def nf4(outputs, inputs, nested, storage=torch.uint8):
    count, levels = outputs * inputs, torch.special.ndtri(torch.linspace(0.03, 0.97, 16)) / 1.9
    codes, blocks = torch.randint(16, (count,), dtype=torch.uint8), -(-count // 64)
    state = {"quant_type": "nf4", "blocksize": 64, "shape": [outputs, inputs]}
    peaks = uniform(blocks, around=0.2)
    stored = {"weight.absmax": peaks}
    if nested:
        table, entries = torch.linspace(-1, 1, 256) ** 3, torch.randint(256, (blocks,))
        scales = uniform(-(-blocks // 16), around=0.05)
        peaks = torch.stack([table[e] * scales[i // 16] + 0.2 for i, e in enumerate(entries)])
        state |= {"nested_blocksize": 16, "nested_offset": 0.2}
        stored = {
            "weight.absmax": entries.byte(),
            "weight.nested_absmax": scales,
            "weight.nested_quant_map": table,
        }
    stored |= {
        "weight": (codes[::2] * 16 + codes[1::2]).view(storage)[:, None],
        "weight.quant_map": levels,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor([*json.dumps(state).encode()]).byte(),
    }
    return stored, (levels[codes.int()] * peaks.repeat_interleave(64)[:count]).view(outputs, inputs)


def nvfp4(*shape, names=("weight", "weight_scale", "weight_scale_2")):
    codes = torch.randint(16, shape)
    sign, exponent, mantissa = codes >> 3, codes >> 1 & 3, codes & 1
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    fine = uniform(*shape[:-1], shape[-1] // 16, around=100).to(torch.float8_e4m3fn)
    coarse = uniform(*shape[:-2], around=4e-4)
    weights = (1 - 2 * sign) * size * fine.float().repeat_interleave(16, -1)
    stored = (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), fine, coarse
    return dict(zip(names, stored, strict=True)), weights * coarse[..., None, None]


def compressed_nvfp4(*shape):
    """compressed-tensors stores the reciprocal of the coarse scale."""
    stored, weights = nvfp4(*shape, names=("weight_packed", "weight_scale", "weight_global_scale"))
    stored["weight_global_scale"] = 1 / stored["weight_global_scale"].view(1)
    return stored | {"input_global_scale": torch.tensor([300.0])}, weights
