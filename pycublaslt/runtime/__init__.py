"""The device: memory, streams, graphs, scratch, and compiling and launching kernels."""
