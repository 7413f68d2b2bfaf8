"""The small kernels."""
