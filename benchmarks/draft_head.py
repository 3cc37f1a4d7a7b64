"""What a model's draft head adds to decoding at given rates of acceptance, and costs a prompt.

    python -m benchmarks.draft_head MODEL --rates 0 0.6 0.8

It is for random weights, whose head is never right. So the head runs and is timed as always, but
each of its guesses is then swapped for the true token at the given rate. No other source drafts.
Answers are held to 200 token ids, since a guess costs more where those are high.
"""

import argparse
import os
import random
import statistics

from inlaid import Engine
from inlaid.core import client
from inlaid.drafts import Drafter
from inlaid.tasks.chat import prepare_completion
from inlaid.tasks.generation import Request


def decode_seconds(reply):
    return reply.timings["total"] - reply.timings["first_token"]


def with_rate(engine, prompt, sampling, answer, rate):
    request = Request(prepare_completion(engine._service, prompt, (), None, sampling))
    sequence = request.sequence
    sequence.drafter = Drafter([], len(answer))
    offer = sequence.drafter.head.offer

    def swapped(guesses):
        true = answer[sequence.generated :][: len(guesses)]
        offer([token if random.random() < rate else token ^ 1 for token in true])

    sequence.drafter.head.offer = swapped
    (last,) = client.stream(engine._core, request, last_only=True)
    if last.reply.token_ids != answer:
        raise SystemExit("drafts changed the answer")
    return last.reply


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rates", type=float, nargs="+", default=[0, 0.6, 0.8])
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--tokens", type=int, default=128, help="tokens to decode")
    parser.add_argument("--first-id", type=int, default=1000, help="of the tokens in the answer")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    options = {"device": "cpu", "threads": args.threads}
    sampling = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}
    sampling["logit_bias"] = dict.fromkeys(range(args.first_id, args.first_id + 200), 100)
    ratios = {}
    with (
        Engine(args.model, speculate=False, **options) as plain,
        Engine(args.model, **options) as drafting,
    ):
        for engine in plain, drafting:
            engine.generate([1000] * args.prompt, max_tokens=8, ignore_eos=True)
        for _ in range(args.rounds):
            prompt = random.choices(range(1000, 30_000), k=args.prompt)
            # The head takes the prompt after the first token is out, so the second is awaited.
            without, with_head = (
                engine.generate(prompt, max_tokens=2, ignore_eos=True).timings["total"]
                for engine in (plain, drafting)
            )
            ratios.setdefault("Prefill", []).append(without / with_head)
            expected = plain.generate(prompt, **sampling)
            for rate in args.rates:
                reply = with_rate(drafting, prompt, sampling, expected.token_ids, rate)
                ratio = decode_seconds(expected) / decode_seconds(reply)
                ratios.setdefault(f"Decode, {rate:.0%} right", []).append(ratio)
    for name, own in ratios.items():
        print(f"{name:<18} {statistics.median(own):.2f}  {min(own):.2f} to {max(own):.2f}")


if __name__ == "__main__":
    main()
