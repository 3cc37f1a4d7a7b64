"""The peak memory of `inlaid read` on more and more pages of a PDF, its child process included.

python -m benchmarks.reading_memory long.pdf --pages 20 200
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def peak(file, pages):
    command = [sys.executable, "-m", "inlaid", "read", file, "--pages", f"1-{pages}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as reading:
        process, highest = psutil.Process(reading.pid), 0
        while reading.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children()]
                highest = max(highest, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
    return highest, reading.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--pages", nargs="+", type=int, default=[20, 200])
    args = parser.parse_args()
    least = 0
    for pages in args.pages:
        highest, status = peak(args.file, pages)
        least = least or highest
        line = f"{pages} pages: {highest / 1e6:,.0f} MB, {highest / least:.2f} times the first"
        print(line + f" (status {status})" * bool(status), flush=True)


if __name__ == "__main__":
    main()
