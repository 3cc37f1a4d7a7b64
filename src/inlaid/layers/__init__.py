"""The layers that families share, written over `ops`."""
