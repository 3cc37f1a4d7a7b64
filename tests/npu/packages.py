"""Tiny transformers models, and packages "compiled" from them for the stand-in."""

import copy
import json

import numpy as np
import torch
import transformers
from ml_dtypes import bfloat16

from tests import tiny
from tests.npu import stand_in

SLICE, WIDTH, LAYERS, RANK = 8, tiny.TEXT["hidden_size"], 3, 4
IMAGE, AUDIO, VIDEO, AUDIO_START = range(tiny.IMAGE, tiny.IMAGE + 4)
TABLE = "model.embed_tokens.weight.bfloat16.bin"
TASKS = ("retrieval", "text-matching")
PROJECTIONS = [f"self_attn.{n}_proj" for n in "qkvo"] + [
    f"mlp.{n}_proj" for n in ("gate", "up", "down")
]
PIXELS = (20, 6)  # Four patches make a token.


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def original(folder, kind):
    """`eurobert` is like nano, whose tokenizer appends a token; `qwen3` is like small."""
    text = tiny.TEXT | {"num_hidden_layers": LAYERS, "head_dim": 12 if kind == "eurobert" else 16}
    config = transformers.AutoConfig.for_model(kind, **text)
    model = tiny.randomized(transformers.AutoModel.from_config(config))
    model.embed_tokens.weight.data = model.embed_tokens.weight.data.bfloat16().float()
    tokenizer = tiny.tokenizer([*tiny.SPECIAL[:3], "<audio>", "<video>", "<audio_start>"])
    tokenizer.add_eos_token = kind == "eurobert"
    tokenizer.save_pretrained(folder)
    ids = {"image_token_index": IMAGE}
    if kind == "qwen3":
        ids = {"image_token_id": IMAGE, "video_token_id": VIDEO}
    tiny.write_json(
        folder / "config.json",
        text_config=text | {"is_causal": kind == "qwen3"},
        audio_token_id=AUDIO,
        special_token_ids=[IMAGE, AUDIO, AUDIO_START],
        **ids,
    )
    return model


@torch.no_grad()
def expected(model, ids, inlays=None, task=None, mask=None):
    """transformers' vector, with the task's adapter merged in."""
    if task:
        model = copy.deepcopy(model)
        for i, layer in enumerate(model.layers):
            for name, (a, b) in _adapter(layer, i, task).items():
                layer.get_submodule(name).weight += torch.tensor(b.astype("f") @ a.astype("f"))
    rows = model.embed_tokens(torch.tensor([ids]))
    for start, inlay in (inlays or {}).items():
        rows[0, start : start + len(inlay)] = torch.tensor(inlay)
    row = model(inputs_embeds=rows, attention_mask=mask).last_hidden_state[0, -1]
    return (row / row.norm()).numpy()


def compile_decoder(
    folder,
    model,
    *,
    capacities=(0, SLICE, 2 * SLICE, 3 * SLICE),
    length=SLICE,
    suffixes=False,
    axes=1,
    normed="output_norm",
    adapter=None,
):
    """`adapter` gives the pairs of LoRA matrices for a layer, its index and a task."""
    folder.mkdir(exist_ok=True)
    config, table = model.config, model.embed_tokens.weight.detach().numpy()
    table.astype(bfloat16).tofile(folder / TABLE)
    kv = config.num_key_value_heads * config.head_dim
    for i, layer in enumerate(model.layers):
        lora = {}
        for task in TASKS if adapter else ():
            for name, pair in adapter(layer, i, task).items():
                lora |= {
                    f"lora_{name.split('.')[1]}_{s}": m for s, m in zip("ab", pair, strict=True)
                }
            (folder / "lora" / task).mkdir(parents=True, exist_ok=True)
            packed = np.concatenate([matrix.ravel() for matrix in lora.values()])
            packed.tofile(folder / "lora" / task / f"layer_{i:02d}.bf16.bin")

        groups = []
        for group, (rows, capacity) in enumerate([(1, 63), *((length, c) for c in capacities)]):
            cache = ([1, capacity, kv] if capacity else [1, 1, WIDTH], "bf16")
            state, new = ([1, rows, WIDTH], "bf16"), ([1, rows, kv], "bf16")
            inputs = {
                "K_cache": cache,
                "V_cache": cache,
                "indices": ([axes, rows], "uint32"),
                "input": state,
                "mask": ([1, rows, capacity + rows], "bf16"),
            } | {name: (lora[name].shape, "bf16") for name in sorted(lora)}
            outputs = {"K_cache_out": new, "V_cache_out": new, "output": state}
            suffix = f"_{group}" if suffixes and group else ""
            groups.append([{n + suffix: p for n, p in side.items()} for side in (inputs, outputs)])
        stand_in.write(
            folder / f"llama_p{length}_l{i}_together.axmodel",
            "layer",
            groups,
            {name: tensor.numpy() for name, tensor in layer.state_dict().items()},
            head_dim=config.head_dim,
            theta=config.rope_parameters["rope_theta"],
            eps=config.rms_norm_eps,
        )

    row = ([1, 1, WIDTH], "bf16")
    outputs = {"output": ([1, 1, len(table)], "bf16")} | ({normed: row} if normed else {})
    stand_in.write(
        folder / "llama_post.axmodel",
        "post",
        [[{"input": row}, outputs]],
        {"norm": model.norm.weight.detach().numpy(), "head": table},
        eps=config.rms_norm_eps,
        normed=normed,
    )


def compile_package(folder, model, multi_task=False, **options):
    """With encoders that are mere matrices."""
    compile_decoder(folder, model, adapter=_adapter if multi_task else None, **options)
    for kind, head, source, size, shape in [
        ("vision", "merger", "pixel_values", "32x40", PIXELS),
        ("audio", "projector", "input_features", "1s", (1, 6, 12)),
        ("audio", "projector", "input_features", "3s", (1, 6, 36)),
    ]:
        if not multi_task:
            encoder(folder / f"tiny_{kind}_{size}.axmodel", source, shape, noise(24, WIDTH))
            continue
        raw = encoder(folder / f"tiny_{kind}_tower_{size}.axmodel", source, shape, noise(24, 10))
        for seed, task in enumerate(TASKS):
            path = folder / f"tiny_{kind}_{head}_{task.replace('-', '_')}_{size}.axmodel"
            encoder(path, f"{kind}_raw_tokens", raw, noise(10, WIDTH, seed=seed))
    return folder


def encoder(path, source, shape, matrix):
    result = [1, int(np.prod(shape)) // len(matrix), matrix.shape[1]]
    ports = [{source: (shape, "float32")}, {"tokens": (result, "float32")}]
    stand_in.write(path, "linear", [ports], {"matrix": matrix / len(matrix) ** 0.5})
    return result


def encoded(array, task=None):
    """What the encoders above make of `array`."""
    rows = array.reshape(-1, 24) / 24**0.5
    if task is None:
        return rows @ noise(24, WIDTH)
    return rows @ noise(24, 10) @ noise(10, WIDTH, seed=TASKS.index(task)) / 10**0.5


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(settings))


def _adapter(layer, index, task):
    pairs = {}
    for i, name in enumerate(PROJECTIONS):
        outputs, inputs = layer.get_submodule(name).weight.shape
        seed = 100 * TASKS.index(task) + 10 * index + i
        a, b = noise(RANK, inputs, seed=seed), noise(outputs, RANK, seed=seed)
        pairs[name] = (a / inputs**0.5).astype(bfloat16), (b / 4).astype(bfloat16)
    return pairs
