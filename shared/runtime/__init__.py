"""Running models: devices, kernels, compiled steps, search and the worker thread."""
