"""Tiny checkpoints, written by transformers, with every parameter random and awkward widths."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image as Pillow
from tokenizers import decoders, pre_tokenizers

SPECIAL = [
    "<|im_start|>",
    "<|im_end|>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]
MERGES = [("Ċ", "Ċ"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġ", "Y")]
START, END, IMAGE = (256 + len(MERGES) + index for index in range(3))
VOCAB = 301

STRING_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Knows lists alone, and no video: anything else it drops in silence.
PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant:"
)

TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
TILE = 48


def tokenizer(special=SPECIAL, template=STRING_TEMPLATE):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in MERGES]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES)
    )
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=template
    )


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            fan_in = parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()
            parameter.data = noise * (1 if "embed_tokens" in name else fan_in**-0.5)
        else:
            parameter.data = noise * 0.2 + ("bias" not in name)
    if isinstance(model, transformers.PreTrainedModel):
        model.set_experts_implementation("eager")  # The default cannot take awkward widths.
    return model.eval()


def text_model(folder, kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **TEXT | changes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def smolvlm(folder, kind="smolvlm"):
    vision = {
        "hidden_size": 36,
        "intermediate_size": 67,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": TILE,
        "patch_size": 8,
    }
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=vision,
        image_token_id=IMAGE,
        pad_token_id=None,
    )
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    tokenizer(template=PARTS_TEMPLATE).save_pretrained(folder)
    name = "SmolVLM" if kind == "smolvlm" else "Idefics3"
    write_json(
        folder / "processor_config.json", processor_class=f"{name}Processor", image_seq_len=9
    )
    write_json(
        folder / "preprocessor_config.json",
        image_processor_type=f"{name}ImageProcessor",
        size={"longest_edge": 3 * TILE},
        max_image_size={"longest_edge": TILE},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.2, 0.4],
        video_sampling={"fps": 1, "max_frames": 6, "video_size": {"longest_edge": TILE}},
    )
    return model


def write_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def picture(width, height, seed=0):
    """Smooth blotches, clear of black and white so that no resize clips."""
    coarse = np.random.default_rng(seed).integers(60, 196, (5, 6, 3), dtype=np.uint8)
    return Pillow.fromarray(coarse).resize((width, height), Pillow.Resampling.BILINEAR)


def token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()
