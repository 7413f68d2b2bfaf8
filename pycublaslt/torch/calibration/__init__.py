"""Calibrates a model's quantized weights to sample inputs, one block at a time."""
