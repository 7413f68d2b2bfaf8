"""From a problem to a core: the steps before it, the steps after it, and slices."""
