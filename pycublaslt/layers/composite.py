"""What the layers share that are made of two others."""

from collections.abc import Collection, Mapping

from ..calls.operands import Array
from ..errors import ArgumentError
from .layer import Layer
from .state import Grads


class Composite(Layer):
    """A layer of two halves. It has the input's gradient and, under their names, those of each half that is dense."""

    _half_names: tuple[str, str]
    _halves: Mapping[str, Layer]  # those whose parameters it holds as they were given

    def _gradient_names(self) -> tuple[str, ...]:
        return "input", *(name for name, half in self._halves.items() if not half._is_quantized), *self._norm_names()

    def _buffers(self, grads: Grads, needs: Collection[str], prefix: str = "") -> dict[str, Array]:
        buffers: dict[str, Array] = {}
        for name, part in vars(grads).items():
            if part is None or name == "input":
                continue
            if name == "norm" and "norm" in needs:
                buffers[f"{self._gain_slot()}_grad"] = part
                continue
            if name not in self._half_names or not isinstance(part, Grads):
                halves = ", ".join(f"{each}=lt.Grads(...)" for each in self._half_names)
                raise ArgumentError(f"accumulate_into: {type(self).__name__} takes lt.Grads({halves})")
            if name in self._halves:
                half = self._halves[name]
                own = set(half._gradient_names()) - {"norm"} if name in needs else ()
                buffers |= half._buffers(part, own, f"{prefix}{name}.")
            else:
                raise ArgumentError(f"accumulate_into has {prefix}{name}, whose gradient is not computed; leave it out")
        return buffers

    def _grads(self, arrays: Mapping[str, Array], prefix: str = "") -> Grads:
        computed = [slot for slot in arrays if slot.endswith("weight_grad")]
        halves = {
            name: half._grads(arrays, f"{prefix}{name}.")
            for name, half in self._halves.items()
            if any(slot.startswith(f"{prefix}{name}.") for slot in computed)
        }
        return Grads(
            arrays.get(f"{prefix}out"), **halves, norm=None if prefix else arrays.get(f"{self._gain_slot()}_grad")
        )
