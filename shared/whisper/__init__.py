"""Our own engine for Whisper checkpoints."""
