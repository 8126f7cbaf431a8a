"""Parakeet: NVIDIA's FastConformer encoder, under a CTC head or a transducer."""
