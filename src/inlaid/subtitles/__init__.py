"""Timed text becomes cues that are fit to publish, and those become SRT or VTT."""

from inlaid.subtitles.cues import Cue, Limits, cut_into_cues
from inlaid.subtitles.formats import clock, to_srt, to_vtt

__all__ = ["Cue", "Limits", "clock", "cut_into_cues", "to_srt", "to_vtt"]
