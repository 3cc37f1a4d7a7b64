from tests import tiny

CHANGES = {
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "intermediate_size": 37,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 1.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}


def write(folder):
    return tiny.text_model(folder, "granitemoe", **CHANGES)


def media():
    return []
