"""Ranks the moments, pages and passages in a folder's files.

`extraction` finds a file's places, `store` keeps them, `fusion` makes one score of several models'
and of exact words, and `finder` runs a search.
"""

from inlaid.search.places.finder import Finder, Match

__all__ = ["Finder", "Match"]
