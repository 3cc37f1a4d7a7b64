"""Shows that `inlaid batch` takes time in proportion to its lines, and no more memory for more.

    python -m benchmarks.batch

Each size is a run of the command, on questions that all differ. A run of one line gives the time
to start, which is taken off before the ratio. Memory is the process's resident peak. The exit
status is 1 if a line of the larger run costs a fifth more, or its peak is a tenth higher.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from inlaid.models.defaults import CHAT_MODEL


def request(number, max_tokens):
    messages = [{"role": "user", "content": f"{number:06d} is my order. Where is it?"}]
    body = {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}
    return {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}


def measure(lines, args, flags):
    """Seconds, and the peak in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        requests, out = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        with requests.open("w") as file:
            file.writelines(json.dumps(request(n, args.max_tokens)) + "\n" for n in range(lines))
        command = ["inlaid", "batch", requests, "--out", out, "-m", args.model, *flags]
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", *command]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit("the command failed")
        with out.open() as file:
            answered = [int(row["custom_id"]) for row in map(json.loads, file) if not row["error"]]
    if sorted(answered) != list(range(lines)):
        sys.exit("the lines were not each answered once")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other flags go to the command."
    )
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--lines", type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument("--max-tokens", type=int, default=8)
    args, flags = parser.parse_known_args()

    measure(1, args, flags)  # Fetches the model, and brings it into the file cache.
    runs = []
    for lines in (1, *args.lines):
        runs.append(run := measure(lines, args, flags))
        print(f"{lines:>8,} lines {run[0]:8.1f} s {run[1]:8.0f} MiB", flush=True)
    (start, _), (few_seconds, few_peak), (many_seconds, many_peak) = runs
    work = args.lines[1] / args.lines[0]
    longer, larger = (many_seconds - start) / (few_seconds - start), many_peak / few_peak
    print(f"{work:g} times the lines: {longer:.1f} times the time, {larger:.2f} times the memory")
    sys.exit(not 0 < longer <= 1.2 * work or larger > 1.1)


if __name__ == "__main__":
    main()
