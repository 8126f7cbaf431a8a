"""Whisper as a speech engine: prompts, decodings and word times."""
