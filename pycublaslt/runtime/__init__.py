"""Devices, arrays, streams, scratch, graphs and kernels. CuPy and cuda-python are imported on first use."""
