"""Converting, filling and saving whole models."""
