"""What each precision of a text model costs, beside llama.cpp's GGUF files of the same model.

    python -m benchmarks.quantization MODEL model-q4_k_m.gguf --llama-server build/bin/llama-server

transformers in fp32 answers some questions greedily. Every contestant then scores those same
tokens. KL is the mean over them, each over the whole vocabulary.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.agreement import report
from benchmarks.race import served
from inlaid import Engine
from inlaid.config import EngineConfig

QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a Python function that merges two sorted lists.",
    "A train goes 210 km in 2.5 hours. How far does it go in 4? Explain.",
    "Tell a short story about a lighthouse keeper.",
    "Explique la différence entre un lac et un étang.",
    "Draft a polite email that moves a meeting to Thursday.",
    "What led to the fall of the Western Roman Empire?",
    "Give a recipe for lentil soup.",
    "Write an SQL query for the three customers who spent most last year.",
    "Wie funktioniert eine Wärmepumpe?",
    "Compare renting a flat with buying one.",
    "Write a poem about the first snow.",
    "Prove that the sum of two odd numbers is even.",
    "Plan two days in Lisbon for a family with small children.",
    "What should I do about a sprained ankle?",
    "Translate into Spanish: The museum is closed on Mondays, but the garden stays open.",
    "Describe a bicycle as a JSON object.",
    "How does a hash table handle collisions?",
    "请简单介绍一下茶的历史。",
    "Summarise the plot of Hamlet.",
]


@torch.no_grad()
def reference(name, tokens):
    """Each prefix of each answer, with its question; and the log-probabilities that follow it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    prefixes, logits = [], []
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        wanted = {"output_logits": True, "return_dict_in_generate": True}
        answer = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **wanted)
        whole = answer.sequences[0].tolist()
        prefixes += [whole[:end] for end in range(inputs["input_ids"].shape[1], len(whole))]
        logits += answer.logits
    return prefixes, torch.cat(logits).log_softmax(-1)


def inlaid_logprobs(engine, prefix, vocabulary):
    return engine.generate(prefix, max_tokens=1, top_logprobs=vocabulary).logprobs[0]


def llama_logprobs(server, prefix, vocabulary):
    asked = {"prompt": prefix, "n_predict": 1, "n_probs": vocabulary, "temperature": 0}
    # The server leaves out the probabilities if it draws half a character. They precede the bias.
    with server.posted("/completion", asked | {"logit_bias": [["a", 100]]}) as response:
        (step,) = json.load(response)["completion_probabilities"]
    return {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("ggufs", nargs="*", type=Path)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--precisions", nargs="*", default=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()
    prefixes, expected = reference(args.model, args.tokens)
    vocabulary = expected.shape[1]

    def score(name, size, logprobs_of):
        steps = (logprobs_of(prefix, vocabulary) for prefix in prefixes)
        found = torch.stack([torch.tensor([step[i] for i in range(vocabulary)]) for step in steps])
        divergences = (expected.exp() * (expected - found)).sum(-1)
        same = (found.argmax(-1) == expected.argmax(-1)).float()
        report(f"{name}, {size / 1e6:,.0f} MB", divergences, same)

    for precision in args.precisions:
        size = EngineConfig(args.model, precision=precision, device="cpu").plan.weights
        with Engine(args.model, precision=precision, device="cpu") as engine:
            score(f"Inlaid {precision}", size, partial(inlaid_logprobs, engine))
    for gguf in args.ggufs:
        with served.started([args.llama_server, "-m", str(gguf), "-c", "1024"]) as server:
            score(gguf.name, gguf.stat().st_size, partial(llama_logprobs, server))


if __name__ == "__main__":
    main()
