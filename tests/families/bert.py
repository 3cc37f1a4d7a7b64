import json

import tokenizers
import torch
import transformers

from tests import tiny

WIDTH, LENGTH = 36, 200
SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 220,
}


def write(folder, kind="bert", reranks=False):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_labels=1)
    config.pad_token_id = 1  # No text below holds it.
    auto = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    model = tiny.randomized(auto.from_config(config))
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer(["[CLS]", "[SEP]"], template=None).backend_tokenizer
    second = int(kind == "bert")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair=f"[CLS] $A [SEP] $B:{second} [SEP]:{second}",
        special_tokens=[("[CLS]", tiny.START), ("[SEP]", tiny.END)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "sentence_bert_config.json", max_seq_length=LENGTH)
    tokenizer.enable_truncation(LENGTH)

    @torch.no_grad()
    def reference(*texts):
        """The rows of a text, or the logit of a pair."""
        encoding = tokenizer.encode(*texts)
        ids, types = torch.tensor([encoding.ids]), torch.tensor([encoding.type_ids])
        return model(ids, **({"token_type_ids": types} if second else {}))[0][0].numpy()

    return reference


def write_reranker(folder):
    return write(folder, reranks=True)


def add_stages(folder, *kinds, **pooling):
    stages = [
        {"path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", "Pooling", *kinds])
    ]
    for stage in stages[1:]:
        (folder / stage["path"]).mkdir()
    (folder / "modules.json").write_text(json.dumps(stages))
    tiny.write_json(folder / "1_Pooling/config.json", **pooling)
