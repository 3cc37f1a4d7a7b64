"""How far Inlaid's answers about pictures are from those of transformers in fp32.

    python -m benchmarks.agreement photo.jpg receipt.jpg

Inlaid answers greedily, and transformers scores the same tokens from its own preprocessing.
KL is the mean over the answer's tokens, each over the whole vocabulary.
"""

import argparse
import json

import torch
import transformers

from inlaid import Engine, Image
from inlaid.media import load_image


@torch.no_grad()
def reference_logprobs(model, processor, picture, question, reply):
    content = [{"type": "image"}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    assert inputs["input_ids"].shape[1] == reply.prompt_tokens, "the prompts differ in length"
    whole = torch.tensor([inputs["input_ids"][0].tolist() + reply.token_ids[:-1]])
    logits = model(input_ids=whole, pixel_values=inputs["pixel_values"]).logits
    return logits[0, -len(reply.token_ids) :].log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--question", default="Describe this in detail.")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--processor-options", type=json.loads, default={}, metavar="JSON")
    args = parser.parse_args()

    processor = transformers.AutoProcessor.from_pretrained(args.model, **args.processor_options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32")
    vocabulary = model.config.text_config.vocab_size
    divergences, agreements = [], []
    options = {"precision": args.precision, "processor_options": args.processor_options}
    with Engine(args.model, **options) as engine:
        for path in args.pictures:
            item = Image(path)
            reply = engine.chat(
                [item, args.question], max_tokens=args.tokens, top_logprobs=vocabulary
            )
            ours = torch.tensor([[step[i] for i in range(vocabulary)] for step in reply.logprobs])
            theirs = reference_logprobs(model, processor, load_image(item), args.question, reply)
            divergences.append((theirs.exp() * (theirs - ours)).sum(-1))
            agreements.append((ours.argmax(-1) == theirs.argmax(-1)).float())
            report(path, divergences[-1], agreements[-1])
    report("all", torch.cat(divergences), torch.cat(agreements))


def report(name, divergences, agreements):
    spread = f"median {divergences.median():.5f}"
    same = f"same top token {agreements.mean():6.1%} of {len(agreements):3}"
    print(f"KL {divergences.mean():.5f}   {spread}   {same}   {name}", flush=True)


if __name__ == "__main__":
    main()
