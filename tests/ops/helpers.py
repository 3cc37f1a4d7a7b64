from itertools import islice

import torch

from inlaid.ops import Norm, pages_for

# Relative to the size of the whole result. In bf16 the twin rounds its outputs to 8 bits, where
# the kernels keep fp32. In int8 a value on a rounding boundary may fall either way; a wrong scale
# or a lost rotation would show as 1e-2 or more.
TOLERANCE = {"fp32": 2e-6, "bf16": 5e-3, "int16": 5e-5, "int8": 5e-4, "int4": 5e-4}


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours - theirs).norm() / theirs.norm())


def without_near_ties(weight, precision):
    """On a grid, int4's search sums exactly, so both back ends break close ties alike."""
    return (weight * 256).round() / 256 if precision == "int4" else weight


def random_norm(width, centered=False):
    bias = torch.randn(width) if centered else None
    return Norm(torch.rand(width) + 0.5, bias, 1e-5, centered)


def scattered_pages(lengths):
    needs = [pages_for(length) for length in lengths]
    numbers = iter(torch.randperm(sum(needs)).tolist())
    return [list(islice(numbers, need)) for need in needs]


def layout_of(ops, counts, lengths, pages):
    layout = ops.new_metadata()
    layout.assign(counts, lengths, pages)
    return layout
