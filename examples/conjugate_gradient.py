"""Solves a linear system in float64 by conjugate gradients. On a GPU, all the iterations are one CUDA graph.

Every coefficient is an array, so no iteration reads anything on the CPU.
"""

import numpy as np
from common import ON_GPU, report, to_device

import pycublaslt as lt

if ON_GPU:
    import cupy
xp = cupy if ON_GPU else np

size, iterations = (2048 if ON_GPU else 128), 30
generator = np.random.default_rng(0)
factor, solution = generator.normal(0, size**-0.5, (size, size)), generator.normal(size=(size, 1))
matrix = factor @ factor.T + np.eye(size)
a, b = to_device(matrix), to_device(matrix @ solution)

x, residual, direction, image = (xp.zeros((size, 1)) for _ in range(4))
one, squared, previous, curvature, step = (xp.ones((1, 1)) for _ in range(5))


def solve():
    x[...], residual[...], direction[...] = 0, b, b
    lt.matmul(residual.T, residual, out=squared)
    for _ in range(iterations):
        lt.matmul(a, direction, out=image)
        lt.matmul(direction.T, image, out=curvature)
        xp.divide(squared, curvature, out=step)
        lt.matmul(direction, one, alpha=step, c=x, out=x)
        lt.matmul(image, one, alpha=xp.negative(step, out=step), c=residual, out=residual)
        previous[...] = squared
        lt.matmul(residual.T, residual, out=squared)
        lt.matmul(residual, one, c=direction, beta=xp.divide(squared, previous, out=step), out=direction)
    return x


def replay():
    graph.launch()
    return x


if ON_GPU:
    solve()  # plans and compiles, which a capture should not have to
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        solve()
        graph = stream.end_capture()
report(f"{iterations} iterations", replay if ON_GPU else solve, solution, limit=1e-10)
