import transformers

from tests import tiny
from tests.families import qwen3_vl
from tests.families.qwen3_vl import media as media

TEXT = tiny.TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 40,
    "rope_parameters": qwen3_vl.ROPE | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 35,
    "max_position_embeddings": 4096,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 29}


def with_long_memory(model):
    """Random rates would forget within a token or two, and so hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 6
        elif name.endswith("norm.weight") and "linear_attn" not in name and "visual" not in name:
            parameter.data -= 1
    return model


def write(folder, kind="qwen3_5", **changes):
    qwen3_vl.processor().save_pretrained(folder)
    model = with_long_memory(qwen3_vl.build(kind, TEXT | changes))
    model.save_pretrained(folder)
    return model


def write_with_experts(folder):
    return write(folder, "qwen3_5_moe", **EXPERTS, shared_expert_intermediate_size=43)


def write_text(folder):
    config = transformers.AutoConfig.for_model("qwen3_5_text", **TEXT)
    model = with_long_memory(tiny.randomized(transformers.AutoModelForCausalLM.from_config(config)))
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model
