"""However the work is cut for the threads, the kernels give the same bits."""

import pytest
import torch

from inlaid.ops import Heads, Matrix, Norm
from tests.ops.helpers import layout_of, scattered_pages

THREADS = [2, 5, 64]


def on_threads(native, threads):
    return type(native)(native.name, threads)


@pytest.mark.parametrize("window", [None, 300])
def test_one_recording_serves_any_drafts_of_as_many_rows(native, window):
    heads, lengths = Heads(2, 24, "bf16"), [770, 50, 1030]
    pages, q = scattered_pages(lengths), torch.randn(18, 3 * 48)
    cache, (k, v) = native.new_cache(heads, 60), torch.randn(2, sum(lengths), 48)
    native.write_cache(None, k, v, cache, layout_of(native, lengths, lengths, pages))
    batches = [([18], [2]), ([2, 16], [1, 0]), ([5, 1, 12], [0, 1, 2]), ([17, 1], [0, 2])]

    def row_by_row(counts, chosen):
        owners = [i for i, count in zip(chosen, counts, strict=True) for _ in range(count)]
        behind = [back for count in counts for back in reversed(range(count))]
        ends = [lengths[i] - back for i, back in zip(owners, behind, strict=True)]
        layout = layout_of(native, [1] * len(q), ends, [pages[i] for i in owners])
        return on_threads(native, 1).attend(q, cache, layout, scale=0.2, window=window)

    for threads in THREADS:
        ops, layout = on_threads(native, threads), native.new_metadata()
        replay = ops.record(lambda: ops.attend(q, cache, layout, scale=0.2, window=window))  # noqa: B023
        for counts, chosen in batches:
            layout.assign(counts, [lengths[i] for i in chosen], [pages[i] for i in chosen])
            assert torch.equal(replay(), row_by_row(counts, chosen))


@pytest.mark.parametrize("precision", ["int4", "int8", "bf16"])
@pytest.mark.parametrize("rows", [1, 7, 67, 803])
def test_an_mlp_is_the_same_whoever_prepares_its_rows(native, precision, rows):
    up = native.pack(Matrix(136, 200, precision, True), [torch.randn(272, 200)])
    down = native.pack(Matrix(200, 136, precision), [torch.randn(200, 136)])
    x, norm = torch.randn(rows, 200), Norm(torch.rand(200), None, 1e-5, False)

    def mlp(threads, x):
        ops = on_threads(native, threads)
        return ops.mlp(x, up, down, norm=norm, activation="silu", residual=x)

    expected = torch.cat([mlp(1, few) for few in x.split(13)])
    for threads in THREADS:
        assert torch.equal(mlp(threads, x), expected)
