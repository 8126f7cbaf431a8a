"""One transformer decoder, described by a spec, and Whisper's encoder and token rules."""
