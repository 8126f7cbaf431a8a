"""The parts of a tiny-audio model: encoder, projector and language model."""
