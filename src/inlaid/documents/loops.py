"""Tells a model's loop from a page that truly repeats itself, by the ink that the repeats claim.

Only the picture is evidence. A PDF's text layer may be wrong, and must not change a reading.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from inlaid.documents.doctags import LOCATION
from inlaid.documents.ink import Ink
from inlaid.results import Block

REPEATS = 3
PROBE = 24  # The last characters, which are looked for earlier in the text.
LONGEST_RULE = 2000  # The most characters without a word, in a dotted line or of empty cells.
# Without repeats, text is invented if it has this many characters for each mark, and some more.
EXCESS, ALLOWANCE = 3, 24
ON_BLANK = 8  # A block with more characters than this for each mark has nothing under it.
COVERED = 0.9  # Boxes that hold this share of the ink cover the page.
FEW_LINES = 400  # In marks, of which a letter has about two.


def has_run_away(
    written: str, parse: Callable[[str], list[Block]], ink: Ink, thorough: bool = False
) -> bool:
    """Whether an unfinished reading holds more than the page can. Unless `thorough`, it is
    checked only if it ends in repeats, which is quick to see."""
    unplaced = LOCATION.sub("", written)
    if not (repeated := _repeated_end(unplaced)) and not thorough:
        return False
    blocks = parse(written)
    if characters(blocks) > EXCESS * ink.marks() + ALLOWANCE:
        return True
    placed = Counter((block.kind, block.box, block.text) for block in blocks if block.box)
    if max(placed.values(), default=0) >= REPEATS:
        return True
    if not (claimed := characters(parse(repeated))):
        return len(repeated) > LONGEST_RULE
    # The last blocks are those that hold the repeats.
    first = len(blocks)
    while first and claimed > 0:
        first -= 1
        claimed -= characters(blocks[first : first + 1])
    return characters(blocks[first:]) > ink.marks(block.box for block in blocks[first:])


def supported(blocks: Sequence[Block], ink: Ink) -> list[Block]:
    """The blocks, less those that repeat another in its very place, or lie on blank paper."""
    distinct = {(block.kind, block.box or i, block.text): block for i, block in enumerate(blocks)}
    return [b for b in distinct.values() if characters([b]) <= ON_BLANK * ink.marks([b.box])]


def cover(blocks: Sequence[Block], ink: Ink) -> bool:
    """Whether their boxes hold all of the page's ink, but for dust and holes."""
    return ink.marks(block.box for block in blocks if block.box) >= COVERED * ink.marks()


def unread_share(blocks: Sequence[Block], ink: Ink) -> float:
    """The share of the page's ink that lies in no box; 0 if that is less than a few lines.
    A block without a box may stand for any of it."""
    total = ink.marks()
    unread = total - ink.marks(block.box for block in blocks)
    return unread / total if unread > max(FEW_LINES, (1 - COVERED) * total) else 0


def characters(blocks: Sequence[Block]) -> int:
    """Count letters and digits only: dots may be too faint to be marks, and underscores join."""
    return sum(sum(map(str.isalnum, block.text)) for block in blocks)


def _repeated_end(text: str) -> str:
    """The end of `text` that is one piece at least `REPEATS` times over, or nothing."""
    probe, end = text[-PROBE:], len(text) - 1
    while len(text) > PROBE and (found := text.rfind(probe, 0, end)) >= 0:
        period = len(text) - PROBE - found
        if REPEATS * period > len(text):
            break
        piece, count = text[-period:], 1
        while text.endswith(piece, 0, len(text) - count * period):
            count += 1
        if count >= REPEATS:
            return piece * count
        end = found + PROBE - 1
    return ""
