"""The models that the front ends use when none is named."""

CHAT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
EMBED_MODEL = "google/siglip-base-patch16-224"
READ_MODEL = "ibm-granite/granite-docling-258M"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRANSCRIBE_MODEL = "openai/whisper-base"
SPEAK_MODEL = "inclusionAI/Ming-Lite-Omni-1.5"


def require_voice(voice: str | None, text: str) -> None:
    """Refuses a voice that `SPEAK_MODEL` cannot use, before its gigabytes are fetched."""
    from inlaid.models.ming.voices import load_voice

    load_voice(voice, text)
