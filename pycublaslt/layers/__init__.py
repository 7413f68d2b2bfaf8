"""Layers: code that turns a forward or backward pass into ordinary plans."""
