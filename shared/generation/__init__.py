"""The generation engine: continuous batching for every model that decodes."""
