"""The stacked experts of transformers' models."""
