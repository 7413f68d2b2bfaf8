"""The public functions that are one small kernel each."""
