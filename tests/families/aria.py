"""With the published canvases, in larger patches. `<|im_end|>` is plain text, as in Aria."""

import tokenizers
import transformers

from inlaid import Image
from tests import tiny

MARKERS = ["</s>", "<fim_prefix>", "<|img|>", "<fim_suffix>"]
END, _, IMAGE, _ = range(tiny.START, tiny.START + len(MARKERS))
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<fim_prefix><|img|><fim_suffix>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
TEXT = tiny.TEXT | {
    "intermediate_size": 37,
    "moe_num_experts": 7,
    "moe_topk": 3,
    "rope_theta": 5e6,
    "eos_token_id": END,
}
VISION = {
    "hidden_size": 36,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 980,
    "patch_size": 35,
}
QUERIES = {14**2: 11, 28**2: 37}


def tokenizer():
    plain = tokenizers.Tokenizer(tiny.tokenizer().backend_tokenizer.model)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    plain.add_special_tokens(MARKERS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain,
        chat_template=TEMPLATE,
        extra_special_tokens={"image_token": "<|img|>"},
    )


def write(folder, text=None, vision=None, **changes):
    config = transformers.AriaConfig(
        text_config=TEXT | (text or {}),
        vision_config=VISION | (vision or {}),
        **{"projector_patch_to_query_dict": QUERIES, "image_token_index": IMAGE} | changes,
    )
    model = tiny.randomized(transformers.AriaForConditionalGeneration(config))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def media():
    return [Image(tiny.picture(150, 70, 1)), Image(tiny.picture(30, 40, 2), detail="low")]
