"""Whisper on vLLM, behind the speech pipeline's engine protocol."""
