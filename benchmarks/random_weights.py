"""Adds random weights to a folder with a model's config, for timing it in its true shapes.

    python -m benchmarks.random_weights FOLDER --tokens "<|image_pad|>" "<|vision_start|>" ...

The tokenizer is a small model's, with these control tokens added. The config's placeholders are
renumbered to match.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import transformers
from safetensors.numpy import save_file

from inlaid.config import EngineConfig
from inlaid.models.qwen3_vl.tower import BLOCK_NAMES

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tensor(name, shape, noise):
    """Matrices keep the size of their inputs, and bounds are wide enough to be seldom reached."""
    if name.endswith(("_min", "_max")):
        return np.full(shape, -20 if name.endswith("_min") else 20, ml_dtypes.bfloat16)
    if len(shape) < 2:
        return np.full(shape, 0.02 if name.endswith("bias") else 0.5, ml_dtypes.bfloat16)
    block = (noise * np.prod(shape[1:]) ** -0.5).astype(ml_dtypes.bfloat16)
    return np.resize(np.roll(block, sum(name.encode()) * 997), shape)


def published(name):
    """Qwen's towers are loaded under other names, which a peer's converter would not know."""
    for stored, own in BLOCK_NAMES.items() if "visual.blocks." in name else ():
        name = name.replace(f".{own}.", f".{stored}.")
    return name


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", nargs="*", default=[])
    args = parser.parse_args()

    planned = EngineConfig(args.folder, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(args.tokens, special_tokens=True)
    tokenizer.chat_template = planned.checkpoint.read_text("chat_template.jinja")
    tokenizer.save_pretrained(args.folder)
    ids = {
        f"{modality}_token_id": tokenizer.convert_tokens_to_ids(placeholder.text)
        for modality, placeholder in planned.family.processor.placeholders.items()
    }
    (args.folder / "config.json").write_text(json.dumps(planned.checkpoint.config | ids))

    noise, manifest = np.random.default_rng(0).standard_normal(3_000_017), planned.manifest
    shapes = {name: x for name, x in manifest.shapes.items() if name not in manifest.fallbacks}
    tensors = {published(name): tensor(name, shape, noise) for name, shape in shapes.items()}
    save_file(tensors, args.folder / "model.safetensors")


if __name__ == "__main__":
    main()
