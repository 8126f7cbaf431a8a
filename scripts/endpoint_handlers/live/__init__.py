"""A client for live transcription."""
