"""The operators that models are written on, in torch and in 8 bits, and CUDA graph capture."""
