import transformers
from tokenizers import processors

from tests import tiny

SIDE, LENGTH = 40, 24
BLOCKS = {
    "hidden_size": 36,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def processor():
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|im_end|>", special_tokens=[("<|im_end|>", tiny.END)]
    )
    pictures = transformers.SiglipImageProcessorPil(
        size={"height": SIDE, "width": SIDE}, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.4]
    )
    return transformers.SiglipProcessor(pictures, tokenizer)


def write(folder):
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.SiglipConfig(
        text_config=BLOCKS | ids | {"vocab_size": tiny.VOCAB, "max_position_embeddings": LENGTH},
        vision_config=BLOCKS | {"image_size": SIDE, "patch_size": 7},
    )
    model = tiny.randomized(transformers.SiglipModel(config))
    model.save_pretrained(folder)
    processor().save_pretrained(folder)
    return model
