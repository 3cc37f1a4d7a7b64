"""The kernels' opaque buffers, and the layout ops on them, against the torch back end."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import torch

from inlaid.ops import Heads, Norm, select_backend
from inlaid.ops.portable import ACTIVATIONS, TorchOps
from tests.ops.helpers import TOLERANCE, error

X, Y = np.random.default_rng(0).standard_normal((2, 7, 12), np.float32)
ROWS = np.array([5, 0, 5, 2])


def scattered(ops, x, y):
    out = ops.zeros(*x.shape)
    ops.scatter(out, ops.upload(ROWS[1:]), y[:3])
    return out


def copied(ops, x, y):
    out = ops.clone(x)
    ops.copy(out.view(7, 3, 4)[1:, 2], y[:6, 3:7])
    return out


STEPS = {
    "add": lambda ops, x, y: ops.add(x, y),
    "add a row": lambda ops, x, y: ops.add(x, y[3:4]),
    "scale": lambda ops, x, y: ops.scale(x[::2], 0.3),
    "gather": lambda ops, x, y: ops.gather(x, ops.upload(ROWS)),
    "scatter": scattered,
    "copy": copied,
    "split rows": lambda ops, x, y: ops.concatenate(x.split(3)[::-1]),
    "split columns": lambda ops, x, y: ops.concatenate(x.split([2, 9, 1], dim=1)[::-1], dim=1),
    "chunk": lambda ops, x, y: ops.concatenate(y.chunk(5, dim=1)),
    "interleave": lambda ops, x, y: ops.concatenate([x[:, :, None], y[:, :, None]], 2).view(7, -1),
}


@pytest.fixture
def ops():
    return select_backend("cpu", 2)


def expected(step, x, y):
    twin = TorchOps(torch.device("cpu"))
    return twin.download(step(twin, twin.upload(x), twin.upload(y)))


@pytest.mark.parametrize("step", STEPS.values(), ids=list(STEPS))
def test_a_layout_op_equals_its_twin_at_once_and_on_replay(ops, step):
    x, y = ops.upload(X.copy()), ops.upload(Y.copy())
    np.testing.assert_array_equal(ops.download(step(ops, x, y)), expected(step, X, Y))
    replay = ops.record(lambda: step(ops, x, y))
    replay()
    ops.copy(x, ops.upload(-Y))
    np.testing.assert_array_equal(ops.download(replay()), expected(step, -Y, Y))


def test_a_recording_keeps_the_order_of_kernels_and_layout_ops(ops):
    def step(ops, x, y):
        norm = Norm(y[0], None, 1e-6, centered=False)
        for _ in range(4):  # Later rounds reuse the buffers of earlier ones.
            x = ops.add(ops.norm(ops.scale(x, 2.0), norm), x)
        return x

    x = ops.upload(X.copy())
    replay = ops.record(lambda: step(ops, x, ops.upload(Y)))
    for values in (X, Y):
        ops.copy(x, ops.upload(values))
        np.testing.assert_allclose(ops.download(replay()), expected(step, values, Y), atol=1e-5)


def test_bf16_rows_are_gathered_as_fp32(ops):
    table = X.astype(ml_dtypes.bfloat16)
    rows = ops.download(ops.gather(ops.upload(table), ops.upload(ROWS)))
    assert rows.dtype == np.float32
    np.testing.assert_array_equal(rows, table[ROWS].astype(np.float32))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(native, twin, activation):
    x = 3 * torch.randn(5, 200)[:, 3:134]
    assert error(native.activate(x, activation), twin.activate(x, activation)) < TOLERANCE["fp32"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x * 2,
        lambda x: x + x,
        lambda x: X + x,
        lambda x: np.tanh(x),
        lambda x: np.array(x),
        lambda x: float(x[0, 0]),
        lambda x: x[ROWS],
        lambda x: torch.from_numpy(X) + x,
    ],
)
def test_arithmetic_outside_the_ops_cannot_be_written(ops, mistake):
    with pytest.raises(TypeError):
        mistake(ops.upload(X))


def test_a_view_never_copies(ops):
    with pytest.raises(ValueError, match="copy"):
        ops.upload(X)[:, :6].view(-1)


def test_a_recorded_step_cannot_read_values(ops):
    with pytest.raises(RuntimeError, match="may only call ops"):
        ops.record(lambda: ops.upload(2 * ops.download(ops.upload(X))))


def test_memory_is_reused_only_once_its_last_view_is_gone(ops):
    kept = ops.download(ops.scale(ops.upload(X), 1.0)[2:])[1:]
    address = ops.download(ops.zeros(*X.shape)).ctypes.data
    np.testing.assert_array_equal(kept, X[3:])
    assert ops.download(ops.empty(*X.shape)).ctypes.data == address


@pytest.mark.parametrize("threads", [1, 3])
def test_ops_that_run_ahead_take_effect_in_order(threads):
    """One thread has no workers, so a started op does nothing until something waits for it."""
    ops = select_backend("cpu", threads)
    heads, metadata = Heads(1, 12, "fp32"), ops.new_metadata()

    def step(scope):
        cache, x = ops.new_cache(heads, 1), ops.upload(X)
        with scope:
            x = ops.add(ops.activate(ops.activate(x, "silu"), "gelu"), x)
            metadata.assign([7], [7], [[0]])
            ops.write_cache(None, x, x, cache, metadata)
            metadata.assign([7], [5], [[0]])
            x = ops.attend(x, cache, metadata, scale=1.0, causal=False)
            within, last = ops.download(x).copy(), ops.activate(x, "silu")
        return within, ops.download(last)

    ahead = step(ops.running_ahead())  # First, so that no buffer holds the answer already.
    assert np.array_equal(ahead, step(nullcontext()))
