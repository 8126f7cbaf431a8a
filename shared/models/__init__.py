"""A transformer's layer, the decoder and the encoder made of it, and Whisper's own parts."""
