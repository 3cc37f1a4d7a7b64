"""Decides what each step computes, and what is kept in memory. It has no tensors or threads."""
