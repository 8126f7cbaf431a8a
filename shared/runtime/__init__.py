"""The device and precision, and the thread that owns a model."""
