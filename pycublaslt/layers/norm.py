"""The RMS norm that a layer may apply to its input."""

import numbers
from collections.abc import Mapping

from .. import stored
from ..arguments import check_type
from ..calls.call import Call
from ..calls.operands import Array, Operand, describe, read
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError
from ..functions.casts import run_op
from ..runtime.devices import Device
from ..runtime.streams import StreamLike
from ..steps.norm import NormOptions
from .operations.norm import NormOperation
from .operations.passes import Pass

_PICKLED = {"_gain": "gain", "_features": "features"}


def _number(name: str, value: object, may_be_negative: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name}: got {value!r}; pass a number")
    if not abs(number := float(value)) <= DType.FP32.max or (number < 0 and not may_be_negative):
        rule = "finite in fp32" if may_be_negative else "finite in fp32, and not negative"
        raise ArgumentError(f"{name}: got {value}; it must be {rule}")
    return number


class RMSNorm:
    """Computes `x * rsqrt(mean(x**2) + eps) * (offset + gain)` over the last axis. Pass it as `norm=`, or call it.

    The mean is taken in float32, or float64 for such an `x`, and the result is rounded to `x`'s type once. It refers to
    the caller's gain, so an update in place takes effect at once. A layer's `backward` gives its gradient.

    Args:
        gain: [K], of any float dtype.
        offset: 1 for Gemma, whose stored gain is the difference from 1.

    Example:
        qkv = lt.Linear(weight, norm=lt.RMSNorm(gain, eps=1e-5))
    """

    def __init__(self, gain: Array, eps: float = 1e-6, offset: float = 0.0) -> None:
        if gain is None:
            raise ArgumentTypeError("gain: got None; pass an array")
        self._options = NormOptions(
            _number("eps", eps, may_be_negative=False), _number("offset", offset, may_be_negative=True)
        )
        view = describe(read(["gain"], [gain])[2])["gain"].array
        check_type("gain", view.dtype)
        if len(view.shape) != 1:
            raise ArgumentError(f"gain has shape {view.shape}; it must be a vector, with one value for each feature")
        self._gain, self._features = gain, view.size

    @property
    def gain(self) -> Array:
        """The caller's own gain."""
        return self._gain

    @property
    def eps(self) -> float:
        """The constant that is added to the mean square."""
        return self._options.eps

    @property
    def offset(self) -> float:
        """The constant that is added to the norm's weight."""
        return self._options.offset

    def __getstate__(self) -> stored.State:
        attributes = dict(vars(self))
        return stored.pickled(attributes, _PICKLED, **attributes.pop("_options")._asdict())

    def __setstate__(self, state: stored.State) -> None:
        state = stored.current(state, stored.upgrade_norm)
        vars(self).update(stored.attributes_in(state, _PICKLED))
        self._options = NormOptions(state["eps"], state["offset"])

    def __repr__(self) -> str:
        return f"<RMSNorm: {self._features} features, eps {self.eps:g}, offset {self.offset:g}>"

    def __call__(self, x: Array, *, out: Array | None = None, stream: StreamLike = None) -> Array:
        """Applies the norm to `x` [..., K]. Returns `out`, or a new array like `x`, without waiting for the GPU."""
        held = run_op(("norm", self._options), {"x": x, "out": out, "gain": self._gain}, self._prepare, stream)
        return held["out"] if out is None else out

    def _prepare(self, operands: Mapping[str, Operand], device: Device) -> Call:
        work = Pass(device, {role: operand.array for role, operand in operands.items()})
        NormOperation.of(self._options).forward(work, None, False)
        return Call(work.program([]), device, operands, ["out"], work.results)


def options_of(norm: object) -> NormOptions | None:
    """Checks a layer's argument."""
    if not isinstance(norm, RMSNorm | None):
        raise ArgumentTypeError(f"norm: got {type(norm).__name__}; pass lt.RMSNorm(gain, eps)")
    return None if norm is None else norm._options
