"""From a problem to a GEMM kernel: the steps before it, the steps after it, and slices."""
