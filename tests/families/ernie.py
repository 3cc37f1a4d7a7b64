"""In transformers' format. `publish` rewrites a folder into Baidu's."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from inlaid import Image, Video
from tests import tiny

TOKENS = {
    f"{kind}{part}_token": f"<|{kind.upper()}_{word}|>"
    for kind in ("image", "video")
    for part, word in [("", "PLACEHOLDER"), ("_start", "START"), ("_end", "END")]
}
SPECIAL = ["<|im_start|>", "<|im_end|>", *TOKENS.values(), "<|end_of_sentence|>"]
IDS = {f"{name}_id": tiny.START + SPECIAL.index(token) for name, token in TOKENS.items()}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"
    "{% else %}<|VIDEO_START|><|VIDEO_PLACEHOLDER|><|VIDEO_END|>{% endif %}{% endfor %}{% endif %}"
    "{% endfor %}assistant: "
)

TEXT = tiny.TEXT | {
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "moe_num_experts": 5,
    "moe_k": 2,
    "moe_intermediate_size": [37, 19],
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [3, 3, 3]},
}
VISION = {"hidden_size": 36, "intermediate_size": 72, "depth": 2, "num_heads": 3, "patch_size": 5}
IMAGE_AREA = {"shortest_edge": 400, "longest_edge": 6000}
VIDEO_AREA = {"shortest_edge": 500, "longest_edge": 1500}


def write(folder, text=(), vision=(), **changes):
    config = transformers.Ernie4_5_VLMoeConfig(
        text_config=TEXT | dict(text), vision_config=VISION | dict(vision), **IDS, **changes
    )
    model = tiny.randomized(transformers.Ernie4_5_VLMoeForConditionalGeneration(config))
    model.save_pretrained(folder)
    tiny.tokenizer(SPECIAL, TEMPLATE).save_pretrained(folder)
    tiny.write_json(
        folder / "processor_config.json",
        image_processor={"size": IMAGE_AREA},
        video_processor={"size": VIDEO_AREA, "min_frames": 4, "max_frames": 9, "fps": None},
    )
    return model


def publish(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    flat = {name: text[name] for name in [*tiny.TEXT, "moe_k", "moe_intermediate_size"]} | {
        "model_type": "ernie4_5_moe_vl",
        "moe_num_experts": [5, 5],
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [4, 3],
        "moe_layer_interval": 1,
        "rope_theta": 50.0,
        "rope_scaling": {"type": "default", "mrope_section": [3, 3, 3]},
        "tie_word_embeddings": True,
        "im_patch_id": IDS["image_token_id"],
        **{name: value for name, value in IDS.items() if "start" in name or "end" in name},
        "vision_config": {
            "embed_dim": 36,
            "mlp_ratio": 2,
            "depth": 2,
            "num_heads": 3,
            "patch_size": 5,
        },
    }
    (folder / "config.json").write_text(json.dumps(flat | changes))
    tensors = {
        name.replace("model.vision_model.", "vision_model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if changes.get("use_temporal_conv", True) or "temporal" not in name
    }
    save_file(tensors | {"model.mtp_block.0.weight": torch.zeros(3)}, folder / "model.safetensors")
    template = TEMPLATE.replace("IMAGE_PLACEHOLDER", "image@placeholder")
    template = template.replace("VIDEO_PLACEHOLDER", "video@placeholder")
    (folder / "chat_template.jinja").write_text(template)


def media():
    return [
        Image(tiny.picture(150, 70, 1)),
        Video([tiny.picture(64, 48, seed) for seed in range(5)]),
        Image(tiny.picture(30, 40, 2)),
    ]
