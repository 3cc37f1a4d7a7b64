import numpy as np
import torch
import transformers

from inlaid import Audio, Image, Video
from tests import tiny

NAMED = {
    **{"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
    **{"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}
MARKUP = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
SPECIAL = ["<|im_start|>", "<|im_end|>", *NAMED.values(), "<|video|>", *MARKUP]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '|>' }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}<|im_start|>model:{# <|tool_call> #}"
)
LOCAL, GLOBAL = "sliding_attention", "full_attention"
TEXT = tiny.TEXT | {
    "pad_token_id": 7,
    "max_position_embeddings": 4096,
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 40,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": tiny.VOCAB,
}
SMALL = {
    "num_hidden_layers": 6,
    "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 11,
}
LARGE = {
    "num_hidden_layers": 3,
    "layer_types": [LOCAL, LOCAL, GLOBAL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 29,
}
PIXELS = {"patch_size": 2, "pooling_kernel_size": 3}
VISION = PIXELS | {
    "hidden_size": 60,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 20,
    "position_embedding_size": 900,
}
MELS = 16
AUDIO = {
    "hidden_size": 36,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "subsampling_conv_channels": [MELS, 5],
    "output_proj_dims": 31,
    "attention_logit_cap": 3.0,
}


def processor(tokens=70):
    tokenizer = tiny.tokenizer(SPECIAL, TEMPLATE)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer._set_model_specific_special_tokens(NAMED)
    return transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(MELS),
        transformers.Gemma4ImageProcessorPil(**PIXELS, max_soft_tokens=tokens),
        tokenizer,
        transformers.Gemma4VideoProcessor(**PIXELS, num_frames=2),
        chat_template=TEMPLATE,
    )


def write(folder, text=SMALL, tokens=70):
    """By default like the E sizes, which alone hear, and clip their towers' activations."""
    own, is_small = processor(tokens), text is SMALL
    own.save_pretrained(folder)
    ids = {
        f"{kind}_token_id": own.tokenizer.convert_tokens_to_ids(f"<|{kind}|>")
        for kind in ("image", "video", "audio")
    }
    config = transformers.Gemma4Config(
        text_config=TEXT | text,
        vision_config=VISION | {"use_clipped_linears": is_small, "standardize": not is_small},
        audio_config=AUDIO if is_small else None,
        **ids,
    )
    model = tiny.randomized(transformers.Gemma4ForConditionalGeneration(config))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith(("q_norm.weight", "embed_tokens.weight")):
            parameter.data /= 4  # Scores are not scaled, and embeddings are scaled up.
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max", "layer_scalar", "std_bias", "std_scale")):
            sign = -1 if name.endswith("_min") else 1
            buffer.copy_(sign * (0.7 + torch.rand(buffer.shape, generator=generator)))
    model.save_pretrained(folder)
    return model


def write_with_experts(folder):
    return write(folder, LARGE | EXPERTS)


def sound(samples):
    return np.random.default_rng(samples).normal(0, 0.1, samples).astype(np.float32)


def media():
    return [
        Image(tiny.picture(150, 70, 1)),
        Video([tiny.picture(60, 42, seed) for seed in (3, 4)]),
        Audio(sound(9000), sample_rate=16_000),
    ]
