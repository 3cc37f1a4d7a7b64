"""Ranks the files of a folder by their likeness to a query."""

from inlaid.search.files import files_under, vectors_of
from inlaid.search.ranking import rank
from inlaid.search.store import VectorStore, default_location

__all__ = ["VectorStore", "default_location", "files_under", "rank", "vectors_of"]
