import json
from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file, save_file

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


class DraftHead(torch.nn.Module):
    """transformers has none, so this is put together from its layers."""

    def __init__(self, decoder):
        super().__init__()
        width = decoder.config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([deepcopy(decoder.layers[1])])
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            deepcopy(decoder.norm) for _ in range(3)
        )

    def forward(self, states, embeddings, rotation):
        halves = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)
        mask = torch.full((states.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        joined = self.fc(torch.cat(halves, -1))
        return self.norm(self.layers[0](joined, position_embeddings=rotation, attention_mask=mask))


def add_draft_head(folder, model):
    head = tiny.randomized(DraftHead(model.get_decoder()))
    for name, parameter in head.named_parameters():
        parameter.data -= float("norm" in name)
    tensors = load_file(path := folder / "model.safetensors", backend="pread")
    save_file(tensors | {f"mtp.{name}": x for name, x in head.state_dict().items()}, path)
    config = json.loads((path := folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    path.write_text(json.dumps(config))
    return head
