"""Published checkpoints, with one reader for each format, and our own saved ones."""
