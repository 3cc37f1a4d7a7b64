"""What is settled about an engine before its weights are read."""

from inlaid.config.engine import EngineConfig

__all__ = ["EngineConfig"]
