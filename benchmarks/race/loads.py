"""The sizes of the loads, and the names of their figures. Peers' environments import this too."""

NAMES = ("photo", "prefill", "decode", "crowd")

QUESTION, FOLLOW_UP_QUESTION = "Describe this.", "Which colours do you see?"
SHORT_PROMPT_TOKENS, LONG_PROMPT_TOKENS = 32, 1000
ANSWER_TOKENS, DECODE_TOKENS = 64, 128
STREAMS = 16

FIGURES = PHOTO, FOLLOW_UP, PREFILL, DECODE, DEEP_DECODE, CROWD, SPEECH, MEMORY = (
    "Photo, first token, s",
    "Follow-up, first token, s",
    "Prefill, tokens/s",
    "Decode, tokens/s",
    "Decode after a long prompt, tokens/s",
    "16 streams, tokens/s",
    "Transcript, s",
    "Server's memory, GB",
)
