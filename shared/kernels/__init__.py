"""Tuned linear layers, the 8-bit ONNX Runtime graph, and CUDA graph capture."""
