"""What a path holds: formats of weights, adapters, tokenizers, and the refusals."""
