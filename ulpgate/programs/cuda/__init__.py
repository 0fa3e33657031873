"""CUDA source: pasted, as files where they stand, and as PyTorch extensions."""
