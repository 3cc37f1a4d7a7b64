"""Video files, animations and lists of frames to timed RGB frames. Start at `load`."""
