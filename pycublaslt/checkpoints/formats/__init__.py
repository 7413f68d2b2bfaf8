"""A reader for each checkpoint format."""
