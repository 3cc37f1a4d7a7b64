import copy

import transformers

from inlaid import Image, Video
from tests import tiny

START, END, IMAGE, VIDEO = (
    f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")
)
SPECIAL = ["<|im_start|>", "<|im_end|>", START, END, IMAGE, VIDEO]
# Shaped like the published one: it wraps both placeholders, can number the items, and takes
# nothing but text from the system and the assistant.
TEMPLATE = (
    "{% set seen = namespace(n=0) %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if 'text' in part %}{{ part.text }}{% elif m.role in ('user', 'tool') %}"
    "{% set seen.n = seen.n + 1 %}{% if add_vision_id %}No. {{ seen.n }}: {% endif %}"
    "<|vision_start|>{{ '<|image_pad|>' if part.type == 'image' else '<|video_pad|>' }}"
    "<|vision_end|>{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PATCH = 6
TOKEN_AREA = (2 * PATCH) ** 2
VISION = {
    "hidden_size": 60,
    "intermediate_size": 67,
    "depth": 4,
    "num_heads": 3,
    "patch_size": PATCH,
    "out_hidden_size": tiny.TEXT["hidden_size"],
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 2],
}
ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [5, 3, 2]}
TEXT = tiny.TEXT | {"num_hidden_layers": 3, "head_dim": 20, "rope_parameters": ROPE}
PIXELS = {"patch_size": PATCH, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.4]}


def areas(least, most):
    return {"shortest_edge": least * TOKEN_AREA, "longest_edge": most * TOKEN_AREA}


def build(kind, text, vision=(), **changes):
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=copy.deepcopy(text),
        vision_config=VISION | dict(vision),
        vision_start_token_id=tiny.END + 1,
        vision_end_token_id=tiny.END + 2,
        image_token_id=tiny.END + 3,
        video_token_id=tiny.END + 4,
        **changes,
    )
    return tiny.randomized(transformers.AutoModelForImageTextToText.from_config(config))


def write_model(folder, vision=(), **changes):
    model = build("qwen3_vl", TEXT, vision, **changes)
    model.save_pretrained(folder)
    return model


def write_with_experts(folder, **experts):
    processor().save_pretrained(folder)
    model = build("qwen3_vl_moe", TEXT | experts)
    model.save_pretrained(folder)
    return model


def processor(image=(), video=()):
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessorPil(**PIXELS | {"size": areas(4, 60)} | dict(image)),
        tiny.tokenizer(SPECIAL, TEMPLATE),
        transformers.Qwen3VLVideoProcessor(
            **PIXELS | {"size": areas(8, 150), "max_frames": 9} | dict(video)
        ),
        chat_template=TEMPLATE,
    )


def write(folder):
    processor().save_pretrained(folder)
    return write_model(folder)


def media():
    return [
        Image(tiny.picture(150, 70, 1)),
        Video([tiny.picture(48, 36, seed) for seed in (3, 4, 5)]),
        Image(tiny.picture(30, 40, 2)),
    ]
