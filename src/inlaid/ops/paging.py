"""The size of a page of the caches, which the kernels and the scheduler share."""

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
