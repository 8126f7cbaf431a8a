"""Models that write tokens at their encoder's frames: CTC heads and transducers."""
