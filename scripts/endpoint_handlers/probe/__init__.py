"""Measure a running endpoint: whether it answers as another does, and what load it takes."""
