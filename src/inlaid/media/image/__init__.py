"""Image files, Pillow images and arrays to upright RGB pixels. Start at `load`."""
