"""One pipeline from recordings to timed text, over any engine."""
