"""The engine's thread, and how callers on other threads give it work and wait for results."""
