"""The caller's arrays: reading them, checking their overlap, and running a program on them."""
