"""Takes the place of `axengine`, with numpy alone.

Its .axmodel files are archives of weights and a description. It computes in float32 from what it is
fed, keeps nothing between runs, and is stricter about a feed than the real library.
As there, unloading a session frees its buffers on a PCIe card, and leaves them on a board.
"""

import json
import sys
from itertools import count
from types import SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

print("[INFO] Available providers: stand-in")

loaded = set()
runs = []  # (file, shape group)
buffers = set()  # In the NPU's memory: (physical address, virtual address).
on_board = True
_addresses = count(1)


def write(path, kind, groups, weights, **settings):
    """`groups`: for each, the inputs and the outputs, as {name: (shape, dtype)}."""
    description = json.dumps({"kind": kind, "groups": groups, "settings": settings})
    with path.open("wb") as file:
        np.savez(file, description=description, **weights)


class InferenceSession:
    def __init__(self, path, providers=None):
        assert isinstance(path, str), "the PCIe provider takes no Path"
        try:
            with np.load(path) as archive:
                self._weights = dict(archive)
        except (ValueError, EOFError):
            raise RuntimeError("Failed to load model.") from None
        self._description = json.loads(self._weights.pop("description").item())
        self._path = path
        self._sess = self._provider()
        loaded.add(self)
        print("[INFO] Compiler version: stand-in")

    def get_inputs(self, shape_group=0):
        return self._nodes(shape_group, 0)

    def get_outputs(self, shape_group=0):
        return self._nodes(shape_group, 1)

    def run(self, output_names, input_feed, run_options=None, shape_group=0):
        assert self in loaded, "the handle was released"
        assert output_names is None
        assert shape_group >= 0
        inputs = self.get_inputs(shape_group)
        # The real library looks for group 0's names in every feed.
        assert input_feed.keys() == {node.name for node in inputs + self.get_inputs()}
        for node in inputs:
            array = input_feed[node.name]
            assert (list(array.shape), array.dtype) == (node.shape, node.dtype), node.name
            assert array.flags.c_contiguous, node.name
        runs.append((self._path, shape_group))

        suffix = f"_{shape_group}"
        feed = {n.name.removesuffix(suffix): input_feed[n.name].astype(np.float32) for n in inputs}
        compute = KINDS[self._description["kind"]]
        outputs = compute(feed, self._weights, **self._description["settings"])
        return [
            outputs[node.name.removesuffix(suffix)].reshape(node.shape).astype(node.dtype)
            for node in self.get_outputs(shape_group)
        ]

    def _provider(self):
        inputs, outputs = (
            [([next(_addresses)], [next(_addresses)]) for _ in self._nodes(0, side)]
            for side in (0, 1)
        )
        own = {(physical[0], virtual[0]) for physical, virtual in inputs + outputs}
        buffers.update(own)
        if not on_board:
            return SimpleNamespace(
                _unload=lambda: (loaded.discard(self), buffers.difference_update(own))
            )
        library = SimpleNamespace(AX_SYS_MemFree=lambda *addresses: buffers.remove(addresses))
        sys.modules["axengine._axe_capi"] = SimpleNamespace(sys_lib=library)
        return SimpleNamespace(
            _unload=lambda: loaded.discard(self), _io_inputs_pool=inputs, _io_outputs_pool=outputs
        )

    def _nodes(self, group, side):
        return [
            SimpleNamespace(name=name, shape=shape, dtype=np.dtype(bfloat16 if t == "bf16" else t))
            for name, (shape, t) in self._description["groups"][group][side].items()
        ]


def _norm(x, weight, eps):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


def _layer(feed, weights, head_dim, theta, eps):
    def linear(x, part, name):
        y = x @ weights[f"{part}.{name}_proj.weight"].T
        if f"lora_{name}_proj_a" in feed:
            y += x @ feed[f"lora_{name}_proj_a"].T @ feed[f"lora_{name}_proj_b"].T
        return y

    def heads(x):
        return x.reshape(len(x), -1, head_dim)

    def rotated(x, name):
        if (weight := weights.get(f"self_attn.{name}_norm.weight")) is not None:
            x = _norm(x, weight, eps)
        pairs = np.arange(head_dim // 2)
        positions = feed["indices"][pairs % len(feed["indices"])].T  # Axes take pairs in turn.
        angles = (positions * theta ** (-2 * pairs / head_dim))[:, None]
        a, b = np.split(x, 2, -1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x, mask = feed["input"][0], feed["mask"][0]
    assert len(x) > 1, "group 0 is for decoding"
    assert set(np.unique(mask)) <= {0, -65536}
    h = _norm(x, weights["input_layernorm.weight"], eps)
    q, k, v = (heads(linear(h, "self_attn", name)) for name in "qkv")
    q, k = rotated(q, "q"), rotated(k, "k")

    def with_cache(name, new):
        capacity = mask.shape[1] - len(x)
        joined = np.concatenate([heads(feed[name][0]), new]) if capacity else new
        return np.repeat(joined, q.shape[1] // new.shape[1], 1)

    scores = np.einsum("qhd,khd->hqk", q, with_cache("K_cache", k)) / head_dim**0.5 + mask
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    mixed = np.einsum("hqk,khd->qhd", shares, with_cache("V_cache", v))
    x = x + linear(mixed.reshape(len(x), -1), "self_attn", "o")
    h = _norm(x, weights["post_attention_layernorm.weight"], eps)
    gate = linear(h, "mlp", "gate")
    x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, "mlp", "up"), "mlp", "down")
    return {"output": x, "K_cache_out": k, "V_cache_out": v}


def _post(feed, weights, eps, normed):
    row = _norm(feed["input"], weights["norm"], eps)
    return {"output": row @ weights["head"].T} | {normed: row}


def _linear(feed, weights):
    (x,) = feed.values()
    return {"tokens": x.reshape(-1, len(weights["matrix"])) @ weights["matrix"]}


KINDS = {"layer": _layer, "post": _post, "linear": _linear}
