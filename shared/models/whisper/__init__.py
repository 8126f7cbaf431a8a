"""Whisper's config, weights, encoder and token rules."""
