"""The time of a search of a large index, once the models are loaded.

    python -m benchmarks.search_scale words.txt --items 100000

One folder has that many passages of the file's words, 100 to a note, and another that many small
pictures. Their vectors are random, since only the search is timed. It includes listing the folder.
"""

import argparse
import hashlib
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import numpy as np

from inlaid import Engine, Image
from inlaid.search import VectorStore, files_under, rank
from inlaid.search.places import Finder
from inlaid.search.places.models import Models
from inlaid.search.ranking import identify

QUERY = "what was the price of the first one"


def timed(name, search):
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        search()
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {statistics.median(seconds[1:]):.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--items", type=int, default=100_000)
    args = parser.parse_args()
    random, words = np.random.default_rng(0), np.array(args.text.read_text("utf-8").split())

    def vectors(count, width):
        rows = random.normal(size=(count, width)).astype(np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        models = Models(lambda name, _: stack.enter_context(Engine(name))._service)
        store = stack.enter_context(closing(VectorStore(Path(scratch, "index"), models.sight.key)))
        (notes := Path(scratch, "notes")).mkdir()
        for number in range(args.items // 100):
            passages = (" ".join(own) + "." for own in random.choice(words, (100, 40)))
            (notes / f"{number}.txt").write_text("\n\n".join(passages), "utf-8")
        text = models.text.documents
        text.rows = lambda inputs: vectors(len(list(inputs)), text.dimensions)
        models.text.fits = lambda _: True

        def places():
            finder = Finder(store, models, Image, print, lambda *_: None)
            list(islice(finder.find(f"{QUERY} {time.time()}", list(files_under(notes, print))), 20))

        timed(f"{args.items:,} passages", places)

        pictures, sight = Path(scratch, "pictures"), models.sight
        for number in range(args.items):
            (path := pictures / f"{number // 500}/{number}.ppm").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(b"P6 1 1 255\n" + hashlib.sha256(b"%d" % number).digest())
        for file in identify(list(files_under(pictures, print)), store, Image, print):
            store.put(file.content, vectors(1, sight.documents.dimensions)[0])

        def files():
            paths = [path for path in files_under(pictures, print) if not store.owns(path)]
            rank(
                sight.vector(f"{QUERY} {time.time()}"), paths, Image, sight.documents, store, print
            )

        timed(f"{args.items:,} pictures", files)


if __name__ == "__main__":
    main()
