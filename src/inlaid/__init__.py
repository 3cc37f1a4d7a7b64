"""Inlaid runs language models that see, hear and speak."""
