"""Seeded random problems over shape, layout, type and epilogue."""

import numpy as np
import oracle


def relaid(array, generator):
    """The same values with other strides."""
    if not array.ndim:
        return array
    order = generator.permutation(array.ndim) if generator.random() < 0.4 else np.arange(array.ndim)
    steps = [int(generator.choice([1, 1, 1, 1, 1, 1, 2, -1])) for _ in order]
    gaps = [int(generator.choice([0, 0, 0, 1, 8])) for _ in order]
    sizes = [array.shape[axis] for axis in order]
    block = np.zeros([size * abs(step) + gap for size, step, gap in zip(sizes, steps, gaps)], array.dtype)
    view = block[tuple(slice(None, None, step) for step in steps)][tuple(slice(size) for size in sizes)]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return view


def random_problem(seed):
    """The keywords of a call, and each array's misalignment in bytes."""
    generator = np.random.default_rng(seed)

    def pick(*options):
        return options[generator.integers(len(options))]

    def chance(share):
        return generator.random() < share

    m, n, k = (pick(1, 3, 8, 16, 24, 33, 64, 72, 130) for _ in range(3))
    dtype = pick("bf16", "bf16", "fp16", "fp32", "fp64")
    batch = pick((), (), (), (3,), (2, 3))
    a_batch, b_batch = (pick(batch, batch, (), tuple(pick(1, size) for size in batch)) for _ in range(2))
    shape = (*np.broadcast_shapes(a_batch, b_batch), m, n)
    out_dtype = pick(dtype, dtype, dtype, "fp32", "bf16")
    keywords = {
        "a": oracle.random((*a_batch, m, k), dtype, seed),
        "b": oracle.random((*b_batch, k, n), dtype, seed + 1, scale=k**-0.5),
        "out": oracle.poisoned(shape, out_dtype),
        "out_dtype": out_dtype,
        "alpha": pick(1.0, 1.0, -0.75),
        "activation": pick(None, *oracle.ACTIVATIONS),
    }
    if dtype == "fp32":
        keywords["precision"] = pick(None, "tf32", "bf16")
    if chance(0.5):
        keywords["bias"] = oracle.random((n,), pick(out_dtype, out_dtype, "fp32"), seed + 2)
    if chance(0.3):
        keywords |= {"c": oracle.random(pick(shape, shape, (n,), (m, 1)), out_dtype, seed + 3), "beta": pick(1.0, -2.0)}
    if chance(0.3):
        keywords["residual"] = oracle.random(shape, out_dtype, seed + 4)
    misalignments = {}
    for name, value in keywords.items():
        if isinstance(value, np.ndarray):
            keywords[name] = relaid(value, generator)
            misalignments[name] = value.itemsize * pick(0, 0, 0, 0, 1, 2)
    return keywords, misalignments
