"""Published checkpoints, with one reader for each format, and pycublaslt's own saved ones."""
