"""What the side-by-side benchmarks share."""

import io
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache

from PIL import Image, ImageOps


def alternate(contestants, inputs):
    """Each contestant's `measure` of each input but the first, which only warms up.

    A contestant is a class and its arguments. It lives in a process of its own.
    """
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        homes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in contestants]
        rounds = [
            [
                home.submit(_measure, contestant, given).result()
                for home, contestant in zip(homes, contestants, strict=True)
            ]
            for given in inputs
        ]
    return list(zip(*rounds[1:], strict=True))


def _measure(contestant, given):
    return _loaded(*contestant).measure(given)


@cache
def _loaded(kind, *arguments):
    return kind(*arguments)


def print_ratios(peer, ours, theirs):
    """Each side is a `{figure: value}` for each round. Ratios above 1 are in our favour."""
    print(f"{'':28}{'Inlaid':>10}{peer:>16}{'ratio':>8}   ratio by round")
    for name in ours[0]:
        a, b = ([figures[name] for figures in side] for side in (ours, theirs))
        summary = max if "memory" in name else statistics.median
        ratios = [x / y if name.endswith("/s") else y / x for x, y in zip(a, b, strict=True)]
        print(
            f"{name:28}{summary(a):10.2f}{summary(b):16.2f}{statistics.median(ratios):7.2f}x"
            f"   {min(ratios):.2f} to {max(ratios):.2f}"
        )


def tinted(source, number):
    """A picture or its file, as a JPEG that differs for each number, so no cache can answer."""
    opened = source if isinstance(source, Image.Image) else Image.open(source)
    picture = ImageOps.exif_transpose(opened).convert("RGB")
    tint = Image.new("RGB", picture.size, (number * 47 % 256, number * 91 % 256, number // 8 % 256))
    file = io.BytesIO()
    Image.blend(picture, tint, 0.06).save(file, "JPEG", quality=92)
    return file.getvalue()
