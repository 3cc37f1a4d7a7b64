import ml_dtypes
import numpy as np
import pytest
import torch

from inlaid.ops import Codes, Matrix, instruction_sets
from inlaid.ops.portable import ACTIVATIONS
from inlaid.ops.rounding import rotate, steps_of
from tests.ops.helpers import TOLERANCE, error, random_norm, without_near_ties

PRECISIONS = list(TOLERANCE)


def pack_for(backends, outputs, inputs, precision, gated=False):
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    weight = without_near_ties(weight, precision)
    bias = torch.randn(len(weight))
    shape = Matrix(outputs, inputs, precision, gated)
    return [ops.pack(shape, weight.split(37), bias) for ops in backends]


def test_the_kernels_are_built():
    assert instruction_sets()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (1, 1, 1),
        (1, 200, 576),
        (2, 70, 1536),
        (3, 40, 768),
        (5, 17, 3),
        (7, 65, 129),
        (23, 72, 4304),
        (301, 130, 75),
    ],
)
def test_linear_equals_its_twin(native, twin, precision, rows, outputs, inputs):
    ours, theirs = pack_for((native, twin), outputs, inputs, precision)
    x = torch.randn(rows, inputs + 5)[:, 2:-3]
    assert error(native.linear(x, ours), twin.linear(x, theirs)) < TOLERANCE[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_fused_linear_equals_its_twin(native, twin, precision, gated, activation):
    ours, theirs = pack_for((native, twin), 101, 90, precision, gated)
    x = torch.randn(13, 90) * 7 + 3
    fused = {
        "norm": random_norm(90, centered=gated),
        "activation": activation,
        "residual": torch.randn(13, 101),
        "addend": torch.randn(13, 101 * (1 + gated)),
        "factor": torch.randn(13, 1),
    }
    expected = twin.linear(x, theirs, **fused)
    assert error(native.linear(x, ours, **fused), expected) < TOLERANCE[precision]


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_activations_hold_far_from_zero(native, activation):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, -300, 300, 1e9])])[:, None]
    identity = native.pack(Matrix(1, 1, "fp32"), [torch.ones(1, 1)])
    ours = native.linear(x, identity, activation=activation)
    torch.testing.assert_close(ours, ACTIVATIONS[activation](x), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rows", [3, 290, 1100])  # The last is enough for the fused stage.
def test_mlp_is_two_linears(native, precision, rows):
    (up,) = pack_for([native], 139, 70, precision, gated=True)
    (down,) = pack_for([native], 70, 139, precision)
    x, norm = torch.randn(rows, 70), random_norm(70)
    hidden = native.linear(x, up, norm=norm, activation="silu")
    fused = native.mlp(x, up, down, norm=norm, activation="silu", residual=x)
    assert torch.equal(fused, native.linear(hidden, down, residual=x))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [2, 72, 1153])
def test_norm_equals_its_twin(native, twin, centered, width):
    x, norm = torch.randn(37, width) + 2, random_norm(width, centered)
    assert error(native.norm(x, norm), twin.norm(x, norm)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_does_not_depend_on_its_batch(native, precision):
    (matrix,) = pack_for([native], 77, 200, precision)
    x = torch.randn(300, 200) * torch.logspace(-3, 3, 300)[:, None]
    together = native.linear(x, matrix, activation="gelu")
    apart = [native.linear(rows, matrix, activation="gelu") for rows in x.split([1, 2, 4, 16, 277])]
    assert torch.equal(together, torch.cat(apart))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_view_gives_the_first_outputs(native, precision):
    (matrix,), x = pack_for([native], 200, 70, precision), torch.randn(3, 70)
    first = native.linear(x, native.first_outputs(matrix, 75))
    assert torch.equal(first, native.linear(x, matrix)[:, :75])


@pytest.mark.parametrize("inputs", [1, 2, 1000, 50_000])
def test_int16_sums_cannot_overflow(native, inputs):
    """A row times itself is the largest sum. Each factor is off by half a step at most."""
    rows = torch.ones(2, inputs) * torch.tensor([[3.0], [-3.0]])
    ours = native.linear(rows, native.pack(Matrix(2, inputs, "int16"), [rows]))
    step = max(1 / 32_767, inputs**0.5 / 46_000)
    assert error(ours, rows @ rows.T) < 1.01 * step


@pytest.mark.parametrize("inputs", [64, 4096])
def test_int16_is_closer_than_bf16(native, inputs):
    weight, x = torch.randn(2, 64, inputs)
    x[:, 7] *= 100
    ours = native.linear(x, native.pack(Matrix(64, inputs, "int16"), [weight]))
    assert error(ours, x @ weight.T) < error(x @ weight.bfloat16().float().T, x @ weight.T)


@pytest.mark.parametrize("seed", range(4))
def test_int8_survives_outlier_channels_and_zero_rows(native, twin, seed):
    """Rounding to steps of s adds independent noise of variance s^2 / 12 to each rotated value.
    Rotation keeps lengths, so an output's error has the variance
    s_x^2 |w|^2 / 12 + s_w^2 |x|^2 / 12 + inputs * s_x^2 s_w^2 / 144."""
    torch.manual_seed(seed)
    weight, x = torch.randn(256, 512), torch.randn(65, 512)
    x[:, 7] *= 300
    weight[:, 7] /= 300
    x[0] = 0
    ours = native.linear(x, native.pack(Matrix(256, 512, "int8"), [weight]))
    assert not ours[0].any()

    def moments(rows, limits):
        steps = steps_of(rotate(rows, twin.ranges.rotation), limits).flatten(1)
        return steps.square().mean(1, keepdim=True) / 12, rows.square().sum(1, keepdim=True)

    x_noise, x_energy = moments(x[1:], twin.ranges.inputs)
    w_noise, w_energy = moments(weight, twin.ranges.weights)
    variance = x_noise * w_energy.T + x_energy * w_noise.T + 512 * x_noise * w_noise.T
    ratio = ((ours - x @ weight.T)[1:].square() / variance).mean().sqrt()
    # The errors of one weight row share the outlier's direction, so there are at least 256
    # independent ones. Their root mean square has a relative deviation of 1 / sqrt(2 * 256).
    # Four of those are allowed. A lost bit would give 2, and a lost rotation over 4.
    assert ratio == pytest.approx(1, abs=4 / (2 * 256) ** 0.5)


def test_int8_is_far_closer_than_plain_rounding_beside_an_outlier(native):
    def plainly_rounded(rows):
        scales = rows.abs().amax(1, keepdim=True) / 127
        return (rows / scales).round() * scales

    weight, x = torch.randn(2, 512, 512)  # Enough rows that the luck of the draw does not count.
    x[:, 7] *= 300
    weight[:, 7] /= 300
    ours = native.linear(x, native.pack(Matrix(512, 512, "int8"), [weight]))
    plain = plainly_rounded(x) @ plainly_rounded(weight).T
    assert error(ours, x @ weight.T) < error(plain, x @ weight.T) / 3


@pytest.mark.parametrize("rows", [2, 4, 14])
@pytest.mark.parametrize("inputs", [64, 4096, 32768])
@pytest.mark.parametrize("period", [[1], [1, -1], [1, 1, 0, 0] + [0] * 28, [1] + [0] * 31])
def test_int8_sums_never_overflow(native, twin, rows, inputs, period):
    """Once rotated, each row is the period at full scale, so its product with itself is largest."""
    block = min(twin.ranges.rotation, inputs)
    wanted = torch.tensor(period * (block // len(period))).float()
    x = (rotate(torch.eye(block), block) @ wanted).repeat(rows, inputs // block)
    x[1::2] *= -1
    ours = native.linear(x, native.pack(Matrix(rows, inputs, "int8"), [x]))
    assert error(ours, x @ x.T) < 0.02


def test_an_outlier_does_not_coarsen_the_rest_of_its_row(native):
    """With one step for the row, set by a rotated block of 64, the error would be `coarse`."""
    weight, x = torch.randn(256, 1536), torch.randn(64, 1536)
    x[:, 7], weight[:, 7] = 1000, 0
    matrix = native.pack(Matrix(256, 1536, "int8"), [weight])
    ours = native.linear(x, matrix)
    x_steps = rotate(x).abs().amax(1, keepdim=True) / 127
    coarse = (x_steps * (1536 / 12) ** 0.5).square().mean().sqrt()
    outlier = torch.zeros(1, 1536).index_fill(1, torch.tensor(7), 1000)
    of_weights = native.linear(outlier, matrix)  # The weights' own error, which the outlier scales.
    assert (ours - of_weights - x @ weight.T).square().mean().sqrt() < 0.75 * coarse


@pytest.mark.parametrize("inputs", [64, 8192, 32768])
def test_the_largest_sums_of_int4_do_not_overflow(native, inputs):
    """A spike at the start of each block rotates to a constant, so every product is the largest."""
    spikes = torch.zeros(2, inputs)
    spikes[:, ::64] = torch.tensor([[1.0], [-1.0]])
    ours = native.linear(spikes, native.pack(Matrix(2, inputs, "int4"), [spikes]))
    # Widening to int8 moves a weight by up to half of one unit in about 100.
    assert error(ours, spikes @ spikes.T) < 0.005


def test_int4_is_far_closer_than_plain_rounding(native):
    weight = torch.randn(64, 1024)
    weight[0] = 0
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True) / 7 + 1e-30  # Also 4.5 bits, with 16 for a scale.
    plain = ((groups / scales).round() * scales).flatten(1)
    ours = native.linear(torch.eye(1024), native.pack(Matrix(64, 1024, "int4"), [weight])).T
    assert not ours[0].any()
    assert error(ours, weight) < 0.7 * error(plain, weight)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "groups", "has_zeros"),
    [(1, 70, 256, 16, False), (9, 33, 131, 3, True), (200, 65, 75, 1, False)],
)
def test_codes_give_the_product_of_their_values(
    native, twin, precision, rows, outputs, inputs, groups, has_zeros
):
    codes = torch.randint(16, (2 * outputs, inputs), dtype=torch.uint8)
    levels, group_of = torch.randn(16), torch.randint(groups, (inputs,), dtype=torch.int32)
    scales = torch.randint(-(2**15) + 1, 2**15, (2 * outputs, groups)) / 2**20
    scales[:, 0] = (2**15 - 1) / 2**20  # So that the kernels' 16 bits hold them all.
    zeros = torch.randint(17, scales.shape) * has_zeros
    values = (levels[codes.long()] - zeros[:, group_of]) * scales[:, group_of]
    blocks = [
        Codes(codes[part], levels, group_of, scales[part], zeros[part] if has_zeros else None)
        for part in (slice(37), slice(37, None))
    ]
    shape = Matrix(outputs, inputs, precision, gated=True)
    x, bias = torch.randn(rows, inputs), torch.randn(2 * outputs)
    for ops in (native, twin):
        expected = ops.linear(x, ops.pack(shape, [values], bias))
        ours = ops.linear(x, ops.pack_codes(shape, blocks, bias))
        assert error(ours, expected) < TOLERANCE[precision]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_weight_is_widened_exactly(native, dtype):
    weights = np.arange(2**16, dtype=np.uint16).view(dtype)[:, None]
    ours = native.linear(torch.ones(1, 1), native.pack(Matrix(2**16, 1, "fp32"), [weights]))
    np.testing.assert_array_equal(ours.numpy().T, weights.astype(np.float32))


def test_a_wrong_shape_is_refused(native):
    (matrix,) = pack_for([native], 8, 16, "int8")
    with pytest.raises(ValueError, match="wrong shape"):
        native.linear(torch.zeros(2, 17), matrix)
    with pytest.raises(ValueError, match="not contiguous"):
        native.linear(torch.zeros(16, 2).T, matrix)
