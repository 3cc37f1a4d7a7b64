"""The time to a photo's first token and to a follow-up's, on any model, beside llama.cpp's server.

    python -m benchmarks.photo MODEL photo.jpg --precision int8 \\
        --peer Q8_0 "build/bin/llama-server -m lm-q8_0.gguf --mmproj mmproj-q8_0.gguf"

All stay loaded, and take turns. Each round has a picture that none has seen.
"""

import argparse
import os
import shlex
import sys
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.race import report, served
from benchmarks.taking_turns import tinted


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    serve = [sys.executable, "-m", "inlaid", "serve", args.model, "--device=cpu", "--no-speculate"]
    commands = {report.OURS: [*serve, "--precision", args.precision]}
    commands |= {name: shlex.split(command) for name, command in args.peer}
    results = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(served.started([*command, "--threads", args.threads]))
            for name, command in commands.items()
        }
        for number in range(args.rounds):
            for name, server in servers.items():
                figures = server.photo(tinted(args.picture, number))
                print(f"{name}: {figures}", file=sys.stderr)
                for figure, value in figures.items():
                    results[figure][name].append(value)
    print(report.table(results))


if __name__ == "__main__":
    main()
