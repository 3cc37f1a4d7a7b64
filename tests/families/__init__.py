"""A tiny checkpoint of each family.

Each of those that chat has `write(folder)`, which returns transformers' model, and `media()`, which
gives a few small items of every modality that it takes. Its prompts must fit in 300 tokens each.
"""

NAMES = ["aria", "ernie", "gemma4", "granite", "inkling", "qwen2", "qwen3_5", "qwen3_vl", "smolvlm"]
