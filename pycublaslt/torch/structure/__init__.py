"""Establishes what a module computes from its source code, without running any of that code."""
