"""Ranks the moments, pages and passages in a folder's files.

`extraction` finds a file's places, and `indexing` puts them in the `store`. `finder` ranks them, by
the one score that `fusion` makes of several models' cosines and of exact words.
"""

from inlaid.search.places.finder import Finder, Match

__all__ = ["Finder", "Match"]
