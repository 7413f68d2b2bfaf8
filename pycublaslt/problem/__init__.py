"""What is to be computed, and the checks of a request for it."""
