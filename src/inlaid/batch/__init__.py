"""Files of OpenAI batch lines, answered in this process or on Ray Data."""

from inlaid.batch.actor import BatchActor

__all__ = ["BatchActor"]
