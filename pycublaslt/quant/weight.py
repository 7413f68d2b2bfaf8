"""A quantized weight, or a 3-D stack of them: one packed, immutable copy that serves every batch size."""

import copy
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arguments import count
from ..calls import operands
from ..calls.call import Call
from ..calls.operands import Array, ArrayInfo
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import STRIP, Format, ScaleLimits
from ..policies import GROUP_SIZES, QuantPolicy
from ..runtime.devices import Device, parse_device
from ..runtime.programs import Program, Ready
from ..runtime.streams import StreamLike
from ..steps.host import Values
from ..views import View
from . import assembly, captures, transfers
from .fields import ONE_A_BYTE, Fields
from .host_codes import HostCodes
from .packing import Parameters, unpack_parameters
from .steps import Dequantize
from .transfers import Buffer


class Unpacked(NamedTuple):
    """The arguments of `QuantizedWeight.from_codes`, in its order."""

    policy: QuantPolicy
    codes: Array
    scales: Array
    zero_points: Array | None
    column_order: Array | None
    global_scale: float | None


class QuantizedWeight:
    """A weight [N, K] as 4- or 8-bit codes and their scales, packed for pycublaslt's kernels. It is never changed.

    `lt.quantize`, `from_codes` and `lt.load_checkpoint` make one, which is then complete on every stream. Use it as a
    `Linear`'s weight, or as `x @ weight.T`. `dequantize` gives its values, and `unpack` its codes.

    A stack [E, N, K] holds one for each expert, for `Experts` or `grouped_matmul`. `stack[e]` is one of them.
    """

    __array_priority__ = 1000  # so that NumPy and CuPy leave `x @ weight.T` to it

    def __init__(self, weight_format: Format, buffer: Buffer, global_scale: float | None, kind: str) -> None:
        self._format, self._buffer, self._global_scale = weight_format, buffer, global_scale
        self._kind = kind  # of the array that it came from, which its own results then are
        self._view = weight_format.view("weight")

    @classmethod
    def from_codes(
        cls,
        policy: QuantPolicy,
        codes: Array,
        scales: Array,
        zero_points: Array | None = None,
        column_order: Array | None = None,
        global_scale: float | None = None,
    ) -> "QuantizedWeight":
        """Makes the weight `weight[n, column_order[j]] = (codes[n, j] - zero_points[n, g]) * scales[n, g] *
        global_scale`.

        `g` is the group of `j`. `codes` has one unsigned integer for each element, which for FP8 and FP4 is its bits.
        """
        source = assembly.codes_source(policy, codes)
        given, words = (scales, zero_points, column_order, global_scale), source.view._replace(dtype=DType.UINT8)
        parameters = assembly.checked_parameters(policy, words.shape, source.device, given)
        weight_format = assembly.format_for(policy, words.shape, parameters)
        buffer = assembly.assemble(weight_format, parameters, source, words)
        return QuantizedWeight(weight_format, buffer, parameters.global_scale, source.kind)

    @classmethod
    def _from_host(cls, codes: HostCodes, device: Device, kind: str) -> "QuantizedWeight":
        policy, shape, words, fields, parameters = codes
        weight_format = assembly.format_for(policy, shape, parameters)
        buffer = assembly.assemble_from_host(weight_format, parameters, words, fields, device)
        return QuantizedWeight(weight_format, buffer, parameters.global_scale, kind)

    @classmethod
    def concat(cls, weights: Iterable["QuantizedWeight"]) -> "QuantizedWeight":
        """Concatenates weights along N, exactly, as for a fused QKV projection."""
        parts = _listed(weights)
        first, *others = traits = [part._shared_traits() for part in parts]
        for name in first:
            if any(other[name] != first[name] for other in others):
                found = "" if name == "column_order" else f" ({', '.join(str(each[name]) for each in traits)})"
                raise ArgumentError(f"weights differ in their {name}{found}, so they cannot be joined exactly")
        if any(part._format.n % STRIP for part in parts[:-1]):
            codes, each = zip(*(part._on_host() for part in parts))
            zero_points = np.concatenate([one.zero_points for one in each]) if parts[0].policy.zero_points else None
            joined = each[0]._replace(scales=np.concatenate([one.scales for one in each]), zero_points=zero_points)
            return parts[0]._like(parts[0].policy, np.concatenate(codes), joined)
        weight_format, buffer = assembly.join_strips([(part._format, part._buffer) for part in parts])
        return QuantizedWeight(weight_format, buffer, parts[0]._global_scale, parts[0]._kind)

    @classmethod
    def stack(cls, weights: Iterable["QuantizedWeight"]) -> "QuantizedWeight":
        """Stacks weights into one [E, N, K], exactly. Each keeps its own column order and global scale."""
        parts = _listed(weights)
        return stacked(of_one_layout(parts), len(parts))

    def _settled(self) -> "QuantizedWeight":
        """Returns the weight as it is now. Only a torch module's can change."""
        return self

    def _probes(self) -> list[Callable[[], object]]:
        """Returns functions that read what a bound call must watch for changes."""
        return []

    def _shared_traits(self) -> dict[str, object]:
        weight_format = self._upright("concat")
        return {
            "policy": weight_format.policy,
            "K": weight_format.k,
            "device": self.device,
            "scales' type": weight_format.scale_type,
            "global_scale": self._global_scale,
            "column_order": weight_format.reordered and self._buffer.read(weight_format.sections["order"]).tobytes(),
        }

    def _upright(self, method: str) -> Format:
        if self._view != self._format.view("weight"):
            raise ArgumentError(f"{method} takes a weight as it was made, not its transpose; use .T again")
        return self._format

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K), or (K, N) for a transpose."""
        return self._view.shape

    @property
    def policy(self) -> QuantPolicy:
        """The policy, which gives the kind of codes and the group size."""
        return self._format.policy

    @property
    def nbytes(self) -> int:
        """The memory that it takes, scales included."""
        return self._buffer.size

    @property
    def device(self) -> str:
        """The device of the weight: "cpu" or "cuda:N"."""
        return str(self._buffer.device)

    @property
    def T(self) -> "QuantizedWeight":
        """The transpose, sharing its memory: the `b` of `lt.matmul(x, qw.T)`."""
        twin = copy.copy(self)
        twin._view = self._view.T
        return twin

    @property
    def mT(self) -> "QuantizedWeight":
        """The transpose of a matrix, or of each matrix of a stack, as in `lt.grouped_matmul(x, stack.mT, offsets)`."""
        return self.T

    def to(self, device: str) -> "QuantizedWeight":
        """Returns a copy on "cpu", "cuda" or "cuda:N", or the weight itself if it is there."""
        target = parse_device(device)
        return self if target == self._buffer.device else self._settled()._copied_to(target)

    def _copied_to(self, device: Device) -> "QuantizedWeight":
        twin = copy.copy(self)
        twin._buffer = Buffer(device, self._buffer.size, "a quantized weight", lasting=True)
        twin._kind = "torch" if self._kind == "torch" else "foreign"
        transfers.copy_buffer(twin._buffer, self._buffer)
        return twin

    def _on_host(self, per_byte: int = 1) -> tuple[Values, Parameters]:
        weight_format = self._upright("unpack")
        parameters = unpack_parameters(weight_format, self._buffer.read, self._global_scale)
        return assembly.plain_codes(weight_format, self._buffer, per_byte), parameters

    def _like(self, policy: QuantPolicy, codes: Values, parameters: Parameters) -> "QuantizedWeight":
        """Makes another weight on the same device, from CPU arrays."""
        return self._beside(HostCodes.checked(policy, codes.shape, codes, ONE_A_BYTE, parameters))

    def _host_codes(self) -> HostCodes:
        codes, parameters = self._on_host(8 // (bits := self.policy._code.bits))
        return HostCodes(self.policy, (len(codes), self.shape[1]), codes, Fields(bits), parameters)

    def _beside(self, codes: HostCodes) -> "QuantizedWeight":
        return self._from_host(codes, self._buffer.device, self._kind)

    def narrow(self, axis: int, start: int, length: int) -> "QuantizedWeight":
        """Returns a copy of `length` rows (axis 0) or columns (axis 1), with exactly their values.

        Grouped columns must start at a multiple of 16, and the copy has smaller groups if that cuts one.
        """
        weight_format = self._upright("narrow")
        axis, start, length = count("axis", axis), count("start", start), count("length", length)
        if axis > 1 or not 0 < length <= self.shape[axis] - start:
            raise ArgumentError(f"axis, start, length: {axis}, {start} and {length} name no part of shape {self.shape}")
        policy = weight_format.policy
        if axis and (weight_format.reordered or (policy.group_size and start % GROUP_SIZES[0])):
            raise ArgumentError(
                f"columns from {start} cannot be taken exactly: they must start at a multiple of {GROUP_SIZES[0]}, "
                "in a weight without a column_order"
            )
        if axis:
            return self._stored_columns(start, length)[0]
        return self._beside(self._host_codes().rows(np.arange(start, start + length)))

    def _stored_columns(self, start: int, length: int) -> tuple["QuantizedWeight", Values | None]:
        """Returns what `HostCodes.columns` does, as a weight."""
        part, columns = self._host_codes().columns(range(start, start + length), start)
        return self._beside(part), columns

    def unpack(self) -> Unpacked:
        """Returns the plain codes and scales, on the weight's device. `from_codes(*qw.unpack())` is the same weight."""
        plain, (*records, global_scale) = self._on_host()
        codes, scales, zero_points, column_order = (
            None if array is None else transfers.to_framework(array, self._kind, self._buffer.device)
            for array in (plain, *records)
        )
        return Unpacked(self.policy, codes, scales, zero_points, column_order, global_scale)

    def dequantize(self, *, stream: StreamLike = None) -> Array:
        """Returns the stored values, in float32."""
        device, upright = self._buffer.device, self._view._replace(transposed=False)
        out = View.dense("out", DType.FP32, upright.shape)
        held: dict[str, Array] = {"weight": self}
        pointers = {"weight": self._buffer.address}
        described = {"weight": operands.Operand(upright, self._kind, device.ordinal, False)}
        on_capture = captures.recorder([("weight", captures.NO_GUARANTEES)])
        Call(self._dequantizing(out), device, described, [], [out], on_capture=on_capture).run(held, pointers, stream)
        return held["out"].swapaxes(-1, -2) if self._view.transposed else held["out"]

    def _dequantizing(self, out: View) -> Program:
        return Dequantize(self._format.view("weight"), out).program(self._buffer.device)

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.shape}, {self.policy}, on {self.device}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ArgumentTypeError(
            "a QuantizedWeight's packed order is private, so it is not pickled; use lt.save_checkpoint"
        )

    def __copy__(self) -> "QuantizedWeight":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> "QuantizedWeight":
        return self


def _listed(weights: Iterable[QuantizedWeight]) -> list[QuantizedWeight]:
    parts = list(weights) if isinstance(weights, Iterable) else []
    if not parts or not all(isinstance(part, QuantizedWeight) for part in parts):
        raise ArgumentTypeError(f"weights: got {weights!r}; pass a list of quantized weights")
    return [part._settled() for part in parts]


def _read(role: str, weight: QuantizedWeight) -> tuple[Array, int, ArrayInfo]:
    if role != "b" and not role.endswith("weight"):
        raise ArgumentTypeError(f"{role} is a QuantizedWeight, which can only be a layer's weight or b; dequantize it")
    view, buffer = weight._view, weight._buffer
    return weight, buffer.address, (role, "quantized", view.shape, (), view, buffer.device.ordinal, 0, False)


class Stack(QuantizedWeight):
    """A 3-D weight [E, N, K] in one buffer, with a matrix for each expert. Its format is that of each matrix."""

    def __init__(self, weight_format: Format, buffer: Buffer, global_scales: Sequence[float | None], kind: str) -> None:
        super().__init__(weight_format, buffer, None, kind)
        self._global_scales, self._view = global_scales, weight_format.stack_view("weight", len(global_scales))

    def __len__(self) -> int:
        return len(self._global_scales)

    def __getitem__(self, index: int) -> QuantizedWeight:
        """Returns one of the weights, which shares the stack's memory."""
        if isinstance(index, bool) or not isinstance(index, numbers.Integral):
            raise ArgumentTypeError(f"a stack's index must be one integer; got {index!r}")
        if not -len(self) <= index < len(self):
            raise ArgumentError(f"the stack has {len(self)} weights, so there is none at {index}")
        buffer = self._buffer.part(self._view.starts[index], self._format.nbytes)
        weight = QuantizedWeight(self._format, buffer, self._global_scales[index], self._kind)
        return weight.T if self._view.transposed else weight

    def __iter__(self) -> Iterator[QuantizedWeight]:
        return map(self.__getitem__, range(len(self)))

    @property
    def T(self) -> QuantizedWeight:
        raise ArgumentError("T would reverse all three axes of a stack; use mT, which swaps the last two")

    @property
    def mT(self) -> "Stack":
        twin = copy.copy(self)
        twin._view = self._view.T
        return twin

    def _upright(self, method: str) -> Format:
        raise ArgumentError(f"{method} takes one matrix, and this is a stack; index it first")

    def _dequantizing(self, out: View) -> Program:
        first = out._replace(shape=out.shape[1:], strides=out.strides[1:], base_alignment=out.narrow(0, 1, 1).alignment)
        run, starts = super()._dequantizing(first).load(self._buffer.device), self._view.starts

        def run_each(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            for index, start in enumerate(starts):
                places = {"weight": pointers["weight"] + start, "out": pointers["out"] + index * out.strides[0]}
                run(places, stream, alpha, beta)

        return Program((Ready(run_each),))


def _traits(weight: QuantizedWeight) -> dict[str, object]:
    weight_format = weight._upright("stack")
    return {
        "policy": QuantPolicy(weight.policy.code, weight.policy.group_size),
        "shape": tuple(weight.shape),
        "device": str(weight.device),
        "scales' type": weight_format.scale_type,
    }


def of_one_layout(weights: Sequence[QuantizedWeight]) -> Iterator[QuantizedWeight]:
    """Yields the weights in one layout.

    If only some have zero points, a column order or a global scale, the others get neutral ones.
    """
    first = _traits(weights[0])
    for index, weight in enumerate(weights):
        for name, found in _traits(weight).items():
            if found != first[name]:
                raise ArgumentError(f"weights 0 and {index} differ in their {name}, {first[name]} and {found}")
    reordered = any(weight._format.reordered for weight in weights)
    scaled = any(weight._format.has_global_scale for weight in weights)
    policy = max((weight.policy for weight in weights), key=lambda each: each.zero_points)
    for weight in weights:
        if (weight._format.reordered, weight._format.has_global_scale, weight.policy) == (reordered, scaled, policy):
            yield weight
            continue
        codes, parameters = weight._on_host()
        if reordered and parameters.column_order is None:
            parameters = parameters._replace(column_order=np.arange(weight.shape[1]))
        if scaled and parameters.global_scale is None:
            parameters = parameters._replace(global_scale=1.0)
        if policy != weight.policy:
            parameters = parameters._replace(zero_points=np.full(parameters.scales.shape, policy._code.zero, np.uint8))
        yield weight._like(policy, codes, parameters)


def stacked(weights: Iterable[QuantizedWeight], count: int) -> Stack:
    """Stacks weights of one layout. Each is copied as it arrives, so they need not all exist at once."""
    formats, global_scales = [], []
    for index, weight in enumerate(weights):
        view, part = weight._format.stack_view("weight", count), weight._buffer
        if not index:
            buffer, kind = Buffer(part.device, view.memory.size, "a stack of weights", lasting=True), weight._kind
        transfers.copy(part.device, buffer.address + view.starts[index], part.address, weight._format.nbytes)
        formats.append(weight._format)
        global_scales.append(weight._global_scale)
    ranges = ScaleLimits(*map(all, zip(*(each.ranges for each in formats))))
    return Stack(formats[0].with_ranges(ranges), buffer, global_scales, kind)


operands.READERS[QuantizedWeight] = operands.READERS[Stack] = _read
