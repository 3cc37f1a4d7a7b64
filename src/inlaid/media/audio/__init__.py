"""Audio files and arrays to mono samples at a model's rate. Start at `load`."""
