"""Seeded random problems over shape, layout, type, precision, epilogue and policy."""

import functools

import numpy as np

import pycublaslt as lt
from tests.support import microscaled, oracle, weights

KINDS = 128
SMALL = (1, 3, 8, 16, 24, 33, 64, 72, 130)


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


def product_shape(a, b):
    """The lengths along K are ignored, since they differ if one operand holds pairs of codes."""
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])


class Draw:
    """One problem's choices.

    Types and epilogues decide which kernels are compiled, so they are drawn by `kind`, which repeats after KINDS seeds,
    and changes every 100,000. Sizes, layouts and values never repeat.
    """

    def __init__(self, seed, *family):
        self.generator, self._key = np.random.default_rng([seed, *family]), (seed % KINDS, seed // 100_000, *family, 9)

    @functools.cached_property
    def kind(self):
        return Draw(*self._key)

    def pick(self, *options):
        return options[self.generator.integers(len(options))]

    def chance(self, share):
        return self.generator.random() < share

    def values(self, shape, dtype, scale=1.0):
        """None is so near zero that a narrowing precision would leave its normal range."""
        if dtype in ("int8", "int32"):
            return self.generator.integers(-128, 128, shape).astype(oracle.TYPES[dtype])
        if dtype.startswith("complex"):
            real, imaginary = (self.values(shape, "fp64", scale) for _ in range(2))
            return np.asarray(real + 1j * imaginary).astype(dtype)
        normal = self.generator.standard_normal(shape)
        return np.asarray((normal + np.copysign(2**-6, normal)) * scale).astype(oracle.TYPES[dtype])

    def scales(self, shape, size=1.0):
        return np.asarray(self.generator.uniform(0.5, 2, shape) * size, np.float32)

    def factors(self, sizes, a_type, b_type, batches=((), (), (), (3,), (2, 3))):
        (m, n, k), batch = sizes, self.pick(*batches)
        a_batch, b_batch = (self.pick(batch, batch, (), tuple(self.pick(1, size) for size in batch)) for _ in range(2))
        b_scale = 1 if b_type.startswith("fp8") else max(k, 1) ** -0.5
        return {"a": self.values((*a_batch, m, k), a_type), "b": self.values((*b_batch, k, n), b_type, b_scale)}

    def epilogue(self, keywords, out_dtype):
        shape = product_shape(keywords["a"], keywords["b"])
        n, wide = (
            keywords["b"].shape[-1] if keywords["b"].ndim > 1 else 1,
            out_dtype if "fp8" not in out_dtype else "bf16",
        )
        keywords |= {
            "out": oracle.poisoned(shape, out_dtype),
            "out_dtype": out_dtype,
            "alpha": self.pick(1.0, 1.0, -0.75),
        }
        keywords["activation"] = self.kind.pick(None, None, *oracle.ACTIVATIONS)
        if self.kind.chance(0.5) and keywords["b"].ndim > 1:
            keywords["bias"] = self.values((n,), self.kind.pick(wide, wide, "fp32"))
        if self.kind.chance(0.25):
            c_shape = self.pick(shape, shape, shape[-1:], (*shape[-2:-1], 1)[: len(shape)])
            keywords |= {"c": self.values(c_shape, wide), "beta": self.pick(1.0, -2.0)}
        if self.kind.chance(0.3):
            keywords["residual"] = self.values(shape, wide)
        return keywords

    def laid_out(self, keywords, share=1.0):
        """The keywords with other strides, and each array's misalignment in bytes."""
        misalignments, odd = {}, self.chance(share)
        for name, value in keywords.items():
            if isinstance(value, np.ndarray):
                keywords[name] = relaid(value, self.generator) if odd else value
                misalignments[name] = value.itemsize * self.pick(0, 0, 0, 0, 1, 2) * odd
        return keywords, misalignments


def random_problem(seed):
    """Small matrices of wide floats: the keywords of a call, and each array's misalignment."""
    draw = Draw(seed)
    dtype, sizes = draw.kind.pick("bf16", "bf16", "fp16", "fp32", "fp64"), [draw.pick(*SMALL) for _ in range(3)]
    keywords = draw.epilogue(draw.factors(sizes, dtype, dtype), draw.kind.pick(dtype, dtype, dtype, "fp32", "bf16"))
    return draw.laid_out(keywords | ({"precision": draw.kind.pick(None, "tf32", "bf16")} if dtype == "fp32" else {}))


def _sizes(draw):
    return draw.pick(*SMALL, 200), draw.pick(*SMALL, 256, 264), draw.pick(*SMALL, 128, 384, 1000, 2048, 4104)


def _unusual(draw):
    """Vectors, empty axes, long sums, every precision and scales."""
    dtype, sizes = (
        draw.kind.pick("bf16", "bf16", "fp16", "fp32", "fp32"),
        [size * draw.chance(0.98) for size in _sizes(draw)],
    )
    keywords = draw.factors(sizes, dtype, dtype, ((), (), (), (), (2,), (2, 1, 2)))
    for name in "ab":
        keywords[name] = (
            draw.values(sizes[2:], dtype, max(sizes[2], 1) ** -0.25) if draw.chance(0.08) else keywords[name]
        )
    keywords["precision"] = draw.kind.pick(None, None, None, "fp32", "tf32", "fp16", "bf16", "fp8", "auto")
    if keywords["precision"] != "fp8" and keywords["a"].ndim == keywords["b"].ndim == 2 and draw.chance(0.15):
        keywords |= {"a_scale": draw.scales(draw.pick((1,), (sizes[0], 1))), "b_scale": draw.scales((1, sizes[1]))}
    keywords["workspace_limit"] = draw.pick(None, None, None, 0, 1 << 16)
    return draw.epilogue(keywords, draw.kind.pick(dtype, dtype, dtype, "fp32"))


def _fp8(draw):
    m, n, k = sizes = _sizes(draw)
    types = draw.kind.pick(*[("fp8_e4m3",) * 2] * 3, ("fp8_e5m2", "fp8_e4m3"), ("fp8_e4m3", "fp8_e5m2"))
    keywords, depth, across = draw.factors(sizes, *types, ((), (), (), (), (2,))), -(-k // 128), -(-n // 128)
    shapes = draw.pick(
        ((1,), (1,)), ((1,), (1,)), ((m, 1), (1, n)), ((1,), (1, n)), ((m, depth), (depth, draw.pick(n, across)))
    )
    keywords |= {"a_scale": draw.scales(shapes[0]), "b_scale": draw.scales(shapes[1], k**-0.5)}
    if (out_dtype := draw.kind.pick("bf16", "bf16", "fp16", "fp32", "fp8_e4m3")) == "fp8_e4m3":
        keywords |= {"out_scale": draw.scales((1,), 0.01), "amax_out": np.float32([1e9])}
    return draw.epilogue(keywords, out_dtype)


def _int8(draw):
    m, n, k = sizes = _sizes(draw)
    keywords = draw.factors(sizes, "int8", "int8")
    if draw.chance(0.5):
        shape = product_shape(keywords["a"], keywords["b"])
        addend = {"c": draw.values(shape, "int32")} if draw.chance(0.4) else {}
        return keywords | addend | {"out": np.full(shape, -1, np.int32)}
    keywords |= {
        "a_scale": draw.scales(draw.pick((1,), (m, 1)), 2**-6),
        "b_scale": draw.scales((1, n), 2**-6 * k**-0.5),
    }
    return draw.epilogue(keywords, draw.kind.pick("bf16", "fp32"))


def _microscaled(draw):
    (m, n, k), names = _sizes(draw), [draw.kind.pick(*microscaled.FORMATS) for _ in "ab"]
    k, batches = k + k % 2, [draw.pick((), (), (), (2,), (2, 1, 1)) for _ in "ab"]
    a, a_scale = microscaled.random_operand(draw.generator, names[0], (*batches[0], m, k))
    b, b_scale = microscaled.random_operand(draw.generator, names[1], (*batches[1], n, k), k**-0.5)
    keywords = {"a": a, "b": b.mT, "a_scale": a_scale, "b_scale": b_scale.mT}
    return draw.epilogue(keywords, draw.kind.pick("bf16", "bf16", "fp16", "fp32"))


def _vectors(draw):
    dtype, k = draw.kind.pick("fp32", "fp64"), draw.pick(1024, 4097, 9000, 70001)
    return draw.epilogue({name: draw.values((k,), dtype, k**-0.25) for name in "ab"}, dtype)


def bare_batch(draw, batches=((2, 3), (3, 1, 2), (5,)), dtypes=("bf16", "fp16", "fp32", "fp64")):
    """With no more of an epilogue than pointer arrays take."""
    dtype = draw.kind.pick(*dtypes)
    keywords = draw.factors([draw.pick(*SMALL) for _ in range(3)], dtype, dtype, batches)
    shape = product_shape(keywords["a"], keywords["b"])
    keywords |= {"out": oracle.poisoned(shape, dtype), "out_dtype": dtype, "alpha": draw.pick(1.0, -0.75)}
    return keywords | ({"c": draw.values(shape, dtype), "beta": draw.pick(1.0, -2.0)} if draw.chance(0.4) else {})


def _with_further_arrays(draw, keywords):
    """Sometimes with alpha and beta as arrays, a bias for each GEMM, or amax_out."""
    out = keywords["out"]
    if out.dtype == np.int32:
        return keywords
    types = [out.dtype] if out.dtype.kind == "c" else [np.float32, np.float32, np.float64, np.float16]
    for name in ("alpha", "beta"):
        if draw.kind.chance(0.25) and name in keywords:
            keywords[name] = np.full(draw.pick((), (1,)), keywords[name], draw.kind.pick(*types))
    if "bias" in keywords and keywords["a"].ndim > 1 and out.ndim > 2 and draw.chance(0.5):
        shape = (*(draw.pick(size, size, 1) for size in out.shape[:-2]), 1, out.shape[-1])
        keywords["bias"] = draw.values(shape, oracle.NAMES[keywords["bias"].dtype])
    if out.dtype.kind != "c" and draw.kind.chance(0.1):
        keywords["amax_out"] = np.float32([1e9])
    return keywords


def complex_problem(seed):
    """As `random_problem`."""
    draw = Draw(seed, 5)
    dtype, sizes = draw.pick("complex64", "complex128"), [size * draw.chance(0.98) for size in _sizes(draw)]
    keywords = draw.factors([*sizes[:2], min(sizes[2], 384)], dtype, dtype)
    shape = product_shape(keywords["a"], keywords["b"])
    keywords |= {"out": oracle.poisoned(shape, dtype), "out_dtype": dtype, "alpha": draw.pick(1.0, -2.0, 0.5 - 2j)}
    keywords["precision"] = draw.pick(None, None, "tf32") if dtype == "complex64" else None
    if draw.chance(0.4):
        keywords |= {"c": draw.values(draw.pick(shape, shape[-1:]), dtype), "beta": draw.pick(1.0, 3j, 1 - 0.25j)}
    keywords |= {
        name: draw.values(size, dtype)
        for name, size in (("bias", shape[-1:]), ("residual", shape))
        if draw.chance(0.25)
    }
    return draw.laid_out(_with_further_arrays(draw, keywords), 0.6)


def put_conjugated(backend, array, misalign=0):
    """The array's values, as the conjugate of what lies in memory."""
    np.conjugate(array, out=array)
    placed = backend.put(array, misalign)
    np.conjugate(array, out=array)
    return lt.conjugated(placed)


def _quantized(draw, seed, sizes=None):
    """Each format costs dozens of compilations, so 100,000 seeds in a row share fourteen."""
    kind = Draw(seed // 100_000, number := int(draw.kind.generator.integers(14)))
    code, dtype = (
        ("int4", "fp8_e4m3", "fp4_e2m1", "int8", "int4", "int4", "nf4")[number % 7],
        kind.pick("bf16", "bf16", "fp16"),
    )
    policy = lt.QuantPolicy(code, kind.pick(None, 16, 32, 64, 128, 128), "int" in code and kind.chance(0.5))
    scale_type = kind.pick("bf16", "fp16", "fp32", *["fp8_e4m3"] * (code == "fp4_e2m1"))
    global_scale, precision = (
        0.03 if scale_type == "fp8_e4m3" or kind.chance(0.2) else None,
        kind.pick(None, None, "fp8"),
    )
    m, n, k = sizes or (
        draw.pick(1, 1, 2, 7, 8, 9, 16, 17, 33, 70, 130, 300),
        draw.pick(1, 40, 64, 101, 264),
        draw.pick(7, 128, 200, 328, 1024, 2000),
    )
    parts = weights.random_codes(policy, n, k, scale_type, 1.0, draw.chance(0.2), global_scale, seed)
    values, transposed = weights.values_of(policy, **parts), precision is None and n > 1 and draw.chance(0.1)
    dtype, b = draw.kind.pick(*[dtype] * 9, "fp32"), values if transposed else values.T
    keywords = {"a": draw.values((*draw.pick((), (), (), (2,)), m, len(b)), dtype), "b": b}
    keywords["precision"] = None if code in ("int8", "nf4") else precision
    return draw.epilogue(keywords, draw.kind.pick(dtype, dtype, dtype, "fp32")), (policy, parts, transposed)


def any_problem(seed):
    """As `random_problem`, over all that `matmul` takes. For a quantized "b", the third result tells how to make it."""
    if seed % 16 == 5:
        return *complex_problem(seed), None
    draw = Draw(seed, 1)
    family = draw.kind.pick(random_problem, random_problem, _unusual, _unusual, _fp8, _int8, _quantized, _quantized)
    if seed % 4 == 2:
        family = draw.kind.pick(_microscaled, _microscaled, bare_batch, bare_batch, _vectors, family)
    if family is random_problem:
        return *random_problem(seed), None
    keywords, weight = _quantized(draw, seed) if family is _quantized else (family(draw), None)
    if "beta" in keywords and draw.chance(0.2):
        keywords |= {"beta": 0.0, "c": np.full_like(keywords["c"], np.nan)}
    keywords = _with_further_arrays(draw, keywords)
    if family is not _quantized and keywords["b"].ndim > 1 and draw.chance(0.5):
        keywords["b"] = keywords["b"].mT.copy().mT  # as a layer's weight lies
    return *draw.laid_out(keywords, 0.4), weight


def many_rows_problem(seed):
    """As `any_problem`, for the prefill kernels: a quantized weight, with 16-bit activations."""
    draw = Draw(seed, 6)
    sizes = draw.pick(17, 33, 64, 70, 129, 300), draw.pick(8, 40, 101, 264, 520), draw.pick(7, 64, 200, 328, 1024, 2000)
    keywords, weight = _quantized(draw, seed, sizes)
    return *draw.laid_out(keywords | {"precision": None}, 0.1), weight
