"""Loss scaling for FP16 gradients, with its state on the device."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import stored
from ..arguments import check_type, count
from ..calls.call import Call
from ..calls.operands import Array, Operand
from ..dtypes import DType
from ..errors import ArgumentError
from ..runtime import cuda
from ..runtime.compiler import Specialization
from ..runtime.devices import Device, parse_device, using
from ..runtime.kernel_arguments import Arguments
from ..runtime.launch import Grid, KernelLaunch, zeroing_program
from ..runtime.programs import Program
from ..runtime.streams import StreamLike
from ..steps import host
from ..steps.finish import Finish
from ..views import View
from .casts import elementwise, run_op

_STATE = ("scale", "clean_steps", "growth_factor", "backoff_factor", "growth_interval")
ARGUMENTS = Arguments(("flag", "scale", "clean_steps"), {"growth": "float", "backoff": "float", "interval": "i64"})


def _arrays_in(grads: Any) -> Iterator[Array]:
    if dataclasses.is_dataclass(grads):
        grads = vars(grads)
    if isinstance(grads, Mapping):
        grads = grads.values()
    if hasattr(grads, "__iter__") and not hasattr(grads, "shape") and not isinstance(grads, str):
        for item in grads:
            yield from _arrays_in(item)
    elif grads is not None:
        yield grads


def _real(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ArgumentError(f"{name}: got {value!r}; it must be a number from {low:g} to {high:g}")
    return float(value)


class LossScaler:
    """Multiplies the loss's gradient so that small ones survive FP16, and finds the largest factor that is safe.

    The scale never falls below 1. `device` defaults to the current GPU, or to the CPU without one.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        device: str | None = None,
    ) -> None:
        self._device = parse_device(device or ("cuda" if cuda.gpu_available() else "cpu"))
        with using(self._device):
            arrays = np if self._device.is_host else cuda.cupy()
            self._scale, self._clean_steps = arrays.empty((), np.float32), arrays.empty((), np.int32)
        self.load_state_dict(dict(zip(_STATE, (init_scale, 0, growth_factor, backoff_factor, growth_interval))))

    @property
    def scale(self) -> Array:
        """A float32 array with no axes, which is updated in place."""
        return self._scale

    def scaled(self, dy: Array, *, stream: StreamLike = None) -> Array:
        """Returns `dy * scale` in `dy`'s dtype, which is the gradient with which to start the backward pass."""

        def prepare(operands: dict[str, Operand], device: Device) -> Call:
            source = self._float_view(operands["dy"])
            out = View.dense("out", source.dtype, source.shape)
            step = elementwise({"source": source, "a_scale": operands["scale"].array, "out": out})
            return Call(step.program(device), device, operands, [], [out])

        return run_op("scaled", {"dy": dy, "scale": self._scale}, prepare, stream)["out"]

    def unscale(self, grads: Any, *, stream: StreamLike = None) -> Array:
        """Divides in place every array in `grads`: an array, `Grads`, or any nesting of lists and dicts of them.

        Returns a float32 array on the device: 1 if any value is infinite or NaN, else 0.
        """
        distinct = {id(array): array for array in _arrays_in(grads)}
        arrays = {f"grads[{index}]": array for index, array in enumerate(distinct.values())}
        if not arrays:
            raise ArgumentError("grads holds no array; pass the gradients to unscale")

        def prepare(operands: dict[str, Operand], device: Device) -> Call:
            flag, scale = View.dense("found_inf", DType.FP32, ()), operands["scale"].array
            views = [self._float_view(operands[name]) for name in arrays]
            steps: list[Finish] = [
                elementwise({"source": v, "out_scale": scale, "amax_out": flag, "out": v}) for v in views
            ]
            parts = [zeroing_program(device, flag), *(step.program(device) for step in steps)]
            return Call(
                Program.chain([*parts, self._scalar_step(device, {"flag": flag})]), device, operands, arrays, [flag]
            )

        return run_op("unscale", arrays | {"scale": self._scale}, prepare, stream)["found_inf"]

    def update(self, found_inf: Array, *, stream: StreamLike = None) -> None:
        """Backs off after an overflow, and grows after `growth_interval` steps without one."""

        def prepare(operands: dict[str, Operand], device: Device) -> Call:
            flag = operands["found_inf"].array
            if flag.dtype is not DType.FP32 or flag.size != 1 or flag.alignment < 4:
                raise ArgumentError(f"found_inf is {flag.dtype} of shape {flag.shape}; pass what unscale returned")
            views = {"flag": flag, "scale": operands["scale"].array, "clean_steps": operands["clean_steps"].array}
            return Call(self._scalar_step(device, views), device, operands, ["scale", "clean_steps"])

        arrays = {"found_inf": found_inf, "scale": self._scale, "clean_steps": self._clean_steps}
        run_op(("update", self._schedule), arrays, prepare, stream)

    def step(self, grads: Any, apply: Callable[[], object]) -> bool:
        """Unscales, updates, and calls `apply` unless there was an overflow, which it waits for the GPU to tell."""
        found_inf = self.unscale(grads)
        self.update(found_inf)
        clean = not found_inf.item()
        if clean:
            apply()
        return clean

    def state_dict(self) -> dict[str, float | int]:
        """Returns the state as plain numbers. This waits for CuPy's current stream."""
        return dict(zip(_STATE, (self._scale.item(), self._clean_steps.item(), *self._schedule)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        if not isinstance(state, Mapping) or state.keys() != set(_STATE):
            raise ArgumentError(f"state: got {state!r}; pass a state_dict(), which has {', '.join(_STATE)}")
        scale = _real("scale", state["scale"], 1, DType.FP32.max)
        growth = _real("growth_factor", state["growth_factor"], 1, DType.FP32.max)
        backoff = _real("backoff_factor", state["backoff_factor"], 0, 1)
        interval, clean_steps = (count(name, state[name]) for name in ("growth_interval", "clean_steps"))
        _real("growth_interval", interval, 1, DType.INT32.max)
        _real("clean_steps", clean_steps, 0, interval - 1)
        self._schedule = growth, backoff, interval
        with using(self._device):
            for array, value in ((self._scale, scale), (self._clean_steps, clean_steps)):
                if self._device.is_host:
                    array.fill(value)
                else:
                    array.set(np.array(value, array.dtype))

    def __getstate__(self) -> stored.State:
        own = "_device", "_scale", "_clean_steps", "_schedule"
        attributes = {name: value for name, value in vars(self).items() if name not in own}
        return stored.pickled(attributes, {}, device=str(self._device), state_dict=self.state_dict())

    def __setstate__(self, state: stored.State) -> None:
        state = stored.current(state, stored.upgrade_loss_scaler)
        LossScaler.__init__(self, device=state["device"])
        self.load_state_dict(state["state_dict"])
        vars(self).update(state["attributes"])

    @staticmethod
    def _float_view(operand: Operand) -> View:
        check_type(operand.array.slot, operand.array.dtype)
        return operand.array

    def _scalar_step(self, device: Device, views: dict[str, View]) -> Program:
        """Sets the flag from the largest magnitude or, given the state too, moves the scale."""
        growth, backoff, interval = self._schedule
        if not device.is_host:
            kernel = Specialization.of("loss_scale", ARGUMENTS, update="scale" in views)
            constants = {"growth": growth, "backoff": backoff, "interval": interval}
            return KernelLaunch(kernel, Grid(1, 1), views, constants).program()

        def compute(arrays: dict[str, host.Values], alpha: float, beta: float) -> dict[str, Any]:
            if "scale" not in arrays:
                return {"flag": ~np.isfinite(arrays["flag"])}
            scale, clean_steps = arrays["scale"], arrays["clean_steps"] + 1
            if arrays["flag"].item():
                return {"scale": np.maximum(scale * backoff, 1), "clean_steps": 0}
            grows = clean_steps >= interval and np.isfinite(scale * growth)
            return {"scale": scale * growth if grows else scale, "clean_steps": clean_steps % interval}

        return host.program(views, ("scale", "clean_steps") if "scale" in views else ("flag",), compute)
