"""Reading a trainer's checkpoint, and serving it on the generation engine."""
