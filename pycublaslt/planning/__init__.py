"""Candidates, the tuner, the cache, and plans."""
