"""The talker of Ming-Lite-Omni 1.5: text to speech codes, and those to sound."""
