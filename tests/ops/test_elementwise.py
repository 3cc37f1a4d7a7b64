import pytest
import torch

from inlaid.ops import Heads, Norm, Rotation


@pytest.mark.parametrize("width", [1, 37, 20_000])
def test_each_formula_is_its_twin(native, twin, width):
    x, y, residual = (torch.randn(3, width + 5)[:, 2:-3] * scale for scale in (9, 30, 1))
    x[0] /= 1000
    norm = Norm(torch.randn(width), None, 1e-6, centered=False)

    def results(ops):
        return [
            *(ops.multiply(x, y), ops.gate(x, y), ops.gate(x, y[:, :1], residual)),
            *(ops.clamp(x, -1.5, 4.0), ops.soft_cap(x, 5.0), ops.add_norm(x, norm, residual, 0.7)),
        ]

    torch.testing.assert_close(results(native), results(twin), rtol=1e-5, atol=2e-6)


def test_queries_are_positioned_as_when_the_cache_is_written(native, twin):
    q, kv = torch.randn(5, 66), torch.randn(5, 22)
    rotation = Rotation(*torch.randn(2, 5, 11))
    norm = Norm(torch.randn(22), None, 1e-6, centered=False)
    alone, written, expected = q.clone(), q.clone(), q.clone()
    native.position(alone, rotation, norm)
    twin.position(expected, rotation, norm)
    (metadata := native.new_metadata()).assign([5], [5], [[0]])
    cache = native.new_cache(Heads(1, 22, "fp32"), 1)
    native.write_cache(written, kv, kv, cache, metadata, rotation=rotation, q_norm=norm)
    assert torch.equal(alone, written)
    torch.testing.assert_close(alone, expected)


@pytest.mark.parametrize("window", [None, 50])
def test_a_span_sees_its_later_keys_across_chunks_of_them(native, twin, window):
    q, k, v = torch.randn(3, 600, 24)
    ahead = torch.zeros(600, 1)
    ahead[100:540, 0] = torch.arange(440).flip(0)

    def attended(ops):
        cache, metadata = ops.new_cache(Heads(2, 12, "fp32"), 19), ops.new_metadata()
        metadata.assign([600], [600], [list(range(19))])
        ops.write_cache(None, k, v, cache, metadata)
        return ops.attend(q, cache, metadata, scale=0.3, window=window, ahead=ahead)

    seen = slice(101 - window if window else 0, 540)
    expected = (0.3 * k[seen, :12] @ q[100, :12]).softmax(0) @ v[seen, :12]
    torch.testing.assert_close(attended(native)[100, :12], expected)
    torch.testing.assert_close(attended(native), attended(twin))
