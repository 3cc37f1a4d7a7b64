"""Runs the steps that the scheduler plans, in one process or several. It makes no decisions."""
