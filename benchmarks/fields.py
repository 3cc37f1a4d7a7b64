"""How many values of generated receipts a model gets right, for each way of asking.

    python -m benchmarks.fields HuggingFaceTB/SmolVLM2-256M-Video-Instruct

Free text counts as right if the printed value stands anywhere in the answer. The other ways must
give the value itself. Half of the receipts have no order number.
"""

import argparse
import io
import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from decimal import Decimal

from benchmarks.receipts import receipt
from inlaid import Engine, Image
from inlaid.documents.fields import read_fields
from inlaid.documents.question import Question
from inlaid.tasks import extract

QUESTION = "Read this receipt."
FIELDS = read_fields("shop,date:date,total:number,payment:cash|card,order_number:integer")
PROPERTIES = {
    "shop": {"type": "string"},
    "date": {"type": "string", "format": "date"},
    "total": {"type": "number"},
    "payment": {"enum": ["cash", "card"]},
    "order_number": {"type": ["integer", "null"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
SCHEMA |= {"additionalProperties": False}


def free_text(engine, picture, sample):
    values = {}
    for name, printed in sample.printed.items():
        answer = engine.chat(
            [picture, f"What is the {name.replace('_', ' ')}?"], max_tokens=64
        ).text
        forms = [re.escape(str(form).strip("$£€ ")) for form in (printed, sample.values[name])]
        is_there = printed and re.search(
            rf"(?<!\d)({'|'.join(forms)})(?!\d)", answer, re.IGNORECASE
        )
        values[name] = sample.values[name] if is_there else answer
    return values, []


def mask_alone(engine, picture, _):
    reply = engine.chat([picture, QUESTION], schema=SCHEMA, max_tokens=128)
    return _parsed(reply.text), reply.warnings


def schema_shown(engine, picture, _):
    question = Question(QUESTION, sampling={"schema": SCHEMA, "max_tokens": 128})
    reply, _ = extract.ask_schema(engine._service, question, [picture])
    return _parsed(reply.text), reply.warnings


def each_field(engine, picture, _):
    question = Question(QUESTION, sampling={"max_tokens": 64}, fields=FIELDS)
    return extract.ask_fields(engine._service, question, [picture])


def _parsed(text):
    with suppress(ValueError):
        return json.loads(text, parse_float=Decimal)
    return {}


def _is_same(found, true):
    return (
        found.casefold() == true.casefold() if type(found) is type(true) is str else found == true
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--receipts", type=int, default=30)
    args = parser.parse_args()
    tallies = defaultdict(Counter)
    with Engine(args.model) as engine:
        for seed in range(args.receipts):
            sample = receipt(seed)
            sample.picture.save(file := io.BytesIO(), "PNG")
            for way in (free_text, mask_alone, schema_shown, each_field):
                values, problems = way(engine, Image(file.getvalue()), sample)
                for name, true in sample.values.items():
                    found = values.get(name)
                    is_flagged = any(line.startswith(f"{name}:") for line in problems)
                    if true is not None and _is_same(found, true):
                        outcome = ["right", name, *["right, flagged"] * is_flagged]
                    else:
                        kind = "empty" if found is None else "flagged" if is_flagged else "silent"
                        outcome = [f"{'absent' if true is None else 'wrong'}, {kind}"]
                        outcome += [f"{name} wrong, silent"] * (kind == "silent" and name == "date")
                    tallies[way.__name__].update(outcome)
    for way, tally in tallies.items():
        print(f"{way}: {'; '.join(f'{name} {count}' for name, count in sorted(tally.items()))}")


if __name__ == "__main__":
    main()
