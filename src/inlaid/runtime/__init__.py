"""Runs many requests at once on one model."""
