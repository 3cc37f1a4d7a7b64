import numpy as np
import transformers

from inlaid import Audio, Image
from tests import tiny

SPECIAL = [
    "<|message_user|>",
    "<|content_model_end_sampling|>",
    "<|unused_200054|>",
    "<|unused_200053|>",
    *("<|message_model|>", "<|message_system|>", "<|end_message|>", "<|audio_end|>"),
    *(
        f"<|content_{kind}|>"
        for kind in ("text", "thinking", "image", "audio_input", "invoke_tool_json")
    ),
]
IMAGE, AUDIO = tiny.IMAGE, tiny.IMAGE + 1
# Every part is a message of its own.
TEMPLATE = (
    "{# <|content_thinking|> #}{{ tools | tojson if tools }}"
    "{% for m in messages %}{% for part in m.content %}<|message_{{ m.role }}|>"
    "{% if part.type == 'text' %}<|content_text|>{{ part.text }}"
    "{% elif part.type == 'image' %}<|content_image|><|unused_200054|>"
    "{% elif part.type == 'audio' %}<|content_audio_input|><|unused_200053|><|audio_end|>"
    "{% endif %}<|end_message|>{% endfor %}{% endfor %}<|message_model|>"
)
# Prompts outrun the window, the extent and the floor.
TEXT = tiny.TEXT | {
    "unpadded_vocab_size": tiny.VOCAB - 9,
    "num_hidden_layers": 3,
    "local_layer_ids": [0, 2],
    "head_dim": 10,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 14,
    "sliding_window_size": 21,
    "d_rel": 5,
    "rel_extent": 27,
    "log_scaling_n_floor": 16,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "moe_intermediate_size": 19,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "route_scale": 1.5,
    "logits_mup_width_multiplier": 1.5,
}


def write(folder, vision=None):
    config = transformers.InklingConfig(
        text_config=dict(TEXT),
        vision_config=vision or {"patch_size": 20, "n_layers": 3},
        audio_config={"mel_vocab_size": 16},
        image_token_id=IMAGE,
        audio_token_id=AUDIO,
    )
    model = tiny.randomized(transformers.InklingForConditionalGeneration(config))
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.copy_(buffer.new_tensor(np.random.default_rng(0).normal(0, 0.2, len(buffer))))
    model.save_pretrained(folder)
    tiny.tokenizer(SPECIAL, TEMPLATE).save_pretrained(folder)
    return model


def sound(count, seed=0):
    """A rising tone in noise."""
    noise = np.random.default_rng(seed).normal(0, 0.02, count)
    return (0.3 * np.sin(np.arange(count) ** 2 / 3e4) + noise).astype(np.float32)


def media():
    return [
        Image(tiny.picture(70, 45)),
        Audio(sound(30_001), sample_rate=16_000),
        Image(tiny.picture(9, 31)),
    ]
