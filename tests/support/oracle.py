"""The published formula and error bound, in a wider type. It shares no code with the package."""

import math

import ml_dtypes
import numpy as np

from tests.support import microscaled

TYPES = {
    "fp64": np.float64,
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "int8": np.int8,
    "int32": np.int32,
    "complex64": np.complex64,
    "complex128": np.complex128,
}
NAMES = {np.dtype(scalar): name for name, scalar in TYPES.items()}
ACTIVATIONS = [None, "relu", "gelu", "gelu_erf", "silu", "relu2"]

# From docs/precision.md, by how products are formed: u, and the limit on the error's norm.
LIMITS = {
    "fp64": (2**-46, 2**-46),
    "fp32": (2**-17, 2**-17),
    "16-bit": (2**-12, 2**-12),
    "to tf32": (2.2e-3, 1.5e-3),
    "to fp16": (1.25e-3, 8e-4),
    "to bf16": (8.1e-3, 6e-3),
    "fp8": (2**-8, 2**-8),
    "to fp8": (0.135, 0.06),
    "to fp8, gradient": (0.2, 0.09),
    "int8": (2**-22, 0),
    "weight to bf16": (4.2e-3, 3e-3),
    "weight to fp16": (1.25e-3, 8e-4),
    "table and weight to bf16": (7.4e-3, 4e-3),
    "table and weight to fp16": (1.6e-3, 8e-4),
}
ACTIVATION_TERMS = {"fp64": 2**-50, "fp32": 2**-21}  # all others: 2**-16


def random(shape, dtype="fp32", seed=0, mean=0.0, scale=1.0):
    generator = np.random.default_rng([seed, *shape])
    values = generator.standard_normal(shape)
    if dtype.startswith("complex"):
        values = values + 1j * generator.standard_normal(shape)
    return np.asarray(values * scale + mean).astype(TYPES[dtype])


def poisoned(shape, dtype="fp32"):
    return np.full(shape, np.nan, TYPES[dtype])


def products(dtype, precision=None):
    name, precision = NAMES[np.dtype(dtype)], getattr(getattr(precision, "precision", None), "value", precision)
    if name.startswith("complex"):
        return "fp64" if name == "complex128" else "to tf32" if precision == "tf32" else "fp32"
    if name == "int8" or name.startswith("fp8"):
        return name[:4].strip("_")
    if precision == "auto":
        precision = "bf16" if name == "fp32" else None
    if precision in (None, "default", "fp32", name) or (precision == "tf32" and name != "fp32"):
        return name if name in ("fp64", "fp32") else "16-bit"
    return f"to {precision}"


def activate(name, z):
    if name == "relu":
        return np.where(z < 0, 0, z)
    if name == "relu2":
        return np.where(z < 0, 0, z * z)
    if name == "gelu":
        return z / 2 * (1 + np.tanh(np.sqrt(2 / z.dtype.type(np.pi)) * (z + 0.044715 * z**3)))
    if name == "gelu_erf":
        return z / 2 * (1 + np.array([math.erf(x) for x in (z / math.sqrt(2)).flat]).reshape(z.shape))
    if name == "silu":
        return z / 2 * (1 + np.tanh(z / 2))
    return z


def slope(name, z):
    """By a central difference in a wider type, so that no formula for a derivative is shared."""
    if name in (None, "relu"):
        return np.ones_like(z) if name is None else (z > 0).astype(z.dtype)
    if name == "relu2":  # whose kink a difference would blur
        return z + abs(z)
    z, step = z.astype(np.longdouble), 2.0**-9
    near, middle, far = (activate(name, z + i * step) - activate(name, z - i * step) for i in (1, 2, 3))
    return ((45 * near - 9 * middle + far) / (60 * step)).astype(np.float64)


def scaled(values, scale):
    """An axis of `scale` that does not broadcast holds one value for each 128."""
    for axis in (-2, -1) if scale.ndim > 1 else ():
        if scale.shape[axis] not in (1, values.shape[axis]):
            scale = np.delete(np.repeat(scale, 128, axis), np.s_[values.shape[axis] :], axis)
    return values * scale


class Expected:
    def __init__(
        self, a, b, *, precision=None, out_dtype=None, activation=None, alpha=1.0, beta=None, formed=None, **arrays
    ):
        if getattr(arrays.get("a_scale"), "itemsize", 4) == 1:
            a, b = (
                microscaled.values_of(a, arrays.pop("a_scale")),
                microscaled.values_of(b.mT, arrays.pop("b_scale").mT).mT,
            )
            formed, out_dtype = formed or "16-bit", out_dtype or "bf16"
        alpha, beta = (each.item() if isinstance(each, np.ndarray) else each for each in (alpha, beta))
        wide = {"d": np.longdouble, "F": np.complex128, "D": np.clongdouble}.get(a.dtype.char, np.float64)

        def widened(name, absent):
            return wide(absent) if arrays.get(name) is None else arrays[name].astype(wide)

        self.products = formed or products(a.dtype, precision)
        self.dtype = np.dtype(TYPES[out_dtype or "bf16"] if out_dtype or self.products == "fp8" else a.dtype)
        left, right = scaled(a.astype(wide), widened("a_scale", 1)), scaled(b.astype(wide), widened("b_scale", 1))
        product, bias = alpha * (left @ right), widened("bias", 0)
        addend = 0 if beta == 0 else (1 if beta is None else beta) * widened("c", 0)
        self.preactivation = np.asarray(product + addend + bias)
        self.unscaled = activate(activation, self.preactivation) + widened("residual", 0)
        self.divisor = widened("out_scale", 1).reshape(())
        self.value = np.asarray(self.unscaled / self.divisor)
        self.terms = abs(product) + abs(addend) + abs(bias)
        self.slack = LIMITS[self.products][0] * abs(alpha) * (abs(left) @ abs(right))
        if activation == "relu2":  # its slope has no bound, and multiplies the errors of its argument
            steepest = 2 * abs(self.preactivation) + self.slack
            self.terms, self.slack = self.terms * steepest, self.slack * steepest
        elif activation not in (None, "relu"):
            self.slack = self.slack + ACTIVATION_TERMS.get(self.products, 2**-16) * abs(self.preactivation)

    def check(self, actual):
        assert (actual.shape, actual.dtype) == (self.value.shape, self.dtype)
        info = ml_dtypes.finfo(actual.real.dtype)
        # A float64 result of narrower operands is only as good as its float32 sums.
        eps = max(float(info.eps), 0 if self.products == "fp64" else 2**-23)
        value = (
            np.clip(self.value, -float(info.max), float(info.max)) if info.bits == 8 else self.value
        )  # FP8 saturates
        error = abs(actual.astype(self.value.dtype) - value)
        with np.errstate(over="ignore"):  # beyond any other type's range, the correctly rounded result is an infinity
            error = np.where(np.isinf(actual) & (actual == value.astype(actual.dtype)), 0, error)
        sizes = (abs(self.unscaled) + self.terms) / abs(self.divisor)
        bound = 2 * eps * sizes + self.slack / abs(self.divisor) + float(info.smallest_normal)
        wrong = ~(error <= bound)
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {np.argwhere(wrong)[0]}: "
            f"{actual[wrong][:3]}, not {self.value[wrong][:3]}"
        )
        if actual.size >= 64:  # in a smaller sample, chance cancellation can shrink the norm
            limit = (eps + LIMITS[self.products][1]) * np.linalg.norm(np.maximum(abs(self.value), sizes / 2).ravel())
            assert np.linalg.norm(error.ravel()) <= limit + float(info.smallest_normal) * math.sqrt(actual.size)

    def check_amax(self, actual):
        """It is taken before the result is rounded, but may follow one rounding to BF16."""
        bound = np.max(2**-6 * (abs(self.unscaled) + self.terms) + self.slack, initial=0)
        assert abs(actual.item() - np.max(abs(self.unscaled), initial=0)) <= bound, "amax_out is wrong"


def check_matmul(backend, a, b, **keywords):
    """Runs `lt.matmul` on copies of the arrays, and checks every element and every input."""
    import pycublaslt as lt

    placed = backend.put_all({"a": a, "b": b, **keywords})
    result = lt.matmul(**placed)
    options = {name: value for name, value in keywords.items() if name not in ("tune", "workspace_limit", "out")}
    Expected(a, b, **options).check(backend.get(result))
    for name, value in placed.items():
        if name == "out":
            assert result is value
            backend.assert_guards_intact(value)
        elif id(value) in backend.images and name != "amax_out":
            backend.assert_unchanged(value)
    return result
