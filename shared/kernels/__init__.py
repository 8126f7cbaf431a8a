"""The operators that models are written on: in torch, in 8 bits for a CPU, and fused for a GPU."""
