"""With a sliding window in one of its layers."""

from tests import tiny


def write(folder):
    return tiny.text_model(
        folder, "qwen2", use_sliding_window=True, sliding_window=37, max_window_layers=1
    )


def media():
    return []
