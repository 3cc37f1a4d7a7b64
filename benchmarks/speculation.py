"""What drafts add to decoding, as ratios over the same engine without them.

python -m benchmarks.speculation --code FILE --document FILE
"""

import argparse
import os
import statistics
from pathlib import Path

from inlaid import Engine
from inlaid.models.defaults import CHAT_MODEL

STORY = "Tell a story about a lighthouse keeper who finds a letter."
EDIT = "```\n{}\n```\n\n{} Reply with the whole code."
QUOTE = "{}\n\nRepeat the text above, word for word."
SCHEMA = {
    "type": "object",
    "properties": {
        "name_of_the_city": {"type": "string", "maxLength": 20},
        "number_of_inhabitants": {"type": "integer", "minimum": 0, "maximum": 10**8},
        "is_a_capital": {"type": "boolean"},
    },
    "required": ["name_of_the_city", "number_of_inhabitants", "is_a_capital"],
    "additionalProperties": False,
}


def seconds(reply):
    return reply.timings["total"] - reply.timings["first_token"]


def loads(plain, args):
    """By name, a question and its keywords. The story is sampled, so that it does not loop."""
    story = {"temperature": 0.8, "seed": 1, "min_tokens": args.tokens}
    told = plain.chat(STORY, max_tokens=args.tokens, **story).text
    document = args.document.read_text()
    return {
        "right prediction": (STORY, story | {"prediction": told}),
        "wrong prediction": (STORY, story | {"prediction": document}),
        "free text": (STORY, story),
        "editing code": (EDIT.format(args.code.read_text(), args.edit), {"temperature": 0}),
        "quoting": (QUOTE.format(document), {"temperature": 0}),
        "a schema": ("Describe Paris.", {"temperature": 0, "schema": SCHEMA}),
    }


def main(args):
    options = {"device": "cpu", "threads": args.threads, "precision": args.precision}
    with (
        Engine(args.model, speculate=False, **options) as plain,
        Engine(args.model, **options) as drafting,
    ):
        print("load              tokens  drafted  accepted  plain/s  ratio  by round")
        for name, (question, keywords) in loads(plain, args).items():
            if args.only and name not in args.only:
                continue
            pairs = [
                [e.chat(question, max_tokens=args.tokens, **keywords) for e in (plain, drafting)]
                for _ in range(args.rounds)
            ]
            if any(without.token_ids != drafted.token_ids for without, drafted in pairs):
                raise SystemExit(f"{name}: drafts changed the answer")
            ratios = [seconds(without) / seconds(drafted) for without, drafted in pairs]
            last, count = pairs[-1][1], len(pairs[-1][1].token_ids)
            speed = (count - 1) / statistics.median(seconds(without) for without, _ in pairs)
            print(
                f"{name:<17} {count:6} {last.drafted:8} {last.accepted:9} {speed:8.1f} "
                f"{statistics.median(ratios):6.2f}  {min(ratios):.2f} to {max(ratios):.2f}",
                flush=True,
            )
            if args.show:
                print(last.text, end="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--code", type=Path, required=True, help="a short program to edit")
    parser.add_argument("--edit", default="Add a comment at the top of this code.")
    parser.add_argument("--document", type=Path, required=True, help="a few paragraphs to quote")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", metavar="LOAD")
    parser.add_argument("--show", action="store_true", help="print the answers")
    main(parser.parse_args())
