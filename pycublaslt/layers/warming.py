"""Does ahead of the calls all that could stall one: tuning, compiling, loading, planning, and growing scratch."""

import contextlib
import sys
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .. import dtypes
from ..arguments import count
from ..calls.frameworks import framework_of
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..planning.ahead import tune_all
from ..planning.candidates import fallback_steps
from ..planning.matmul import TuneLike
from ..planning.planner import MEASURING, Tune, parse_tune
from ..problem.problem import Problem
from ..problem.rows import bucket_tops, class_tops, row_class
from ..runtime import scratch
from ..runtime.devices import Device, parse_device, using
from ..runtime.launch import compile_in_parallel, kernel_launches
from ..runtime.programs import Program
from .base import BaseLayer
from .calls import keep_class_pass
from .operations.base import Operation
from .operations.passes import Pass


class WarmupSpec(NamedTuple):
    """The calls to prepare for. `warm_up` explains the fields."""

    max_rows: int | None
    rows: tuple[int, ...]
    dtype: DType | None
    out_dtype: DType | None
    accumulate: DType | None
    tune: Tune | None
    residual: bool
    train: bool

    @classmethod
    def checked(
        cls,
        max_rows: int | None,
        dtype: DTypeLike,
        rows: Iterable[int] | None,
        tune: TuneLike | None,
        residual: bool,
        out_dtype: DTypeLike,
        train: bool,
        accumulate: DTypeLike,
    ) -> "WarmupSpec":
        if (max_rows is None) == (rows is None):
            raise ArgumentError("max_rows, rows: give exactly one, as in max_rows=4096 or rows=[1, 16]")
        if not isinstance(rows, Iterable | None):
            raise ArgumentTypeError(f"rows: got {rows!r}; pass a list of row counts")
        if accumulate is not None and not train:
            raise ArgumentError("accumulate concerns the backward pass; pass train=True too")

        def parsed(name: str, value: DTypeLike) -> DType | None:
            return None if value is None else dtypes.dtype(value, name)

        return cls(
            None if max_rows is None else count("max_rows", max_rows),
            () if rows is None else tuple(count("rows", each) for each in rows),
            parsed("dtype", dtype),
            parsed("out_dtype", out_dtype),
            parsed("accumulate", accumulate),
            None if tune is None else parse_tune(tune),
            bool(residual),
            bool(train),
        )


class _Group:
    """Equal layers, and their passes."""

    def __init__(self, layer: BaseLayer, warmup: WarmupSpec) -> None:
        self.layers, self._foreseen, self._layer = [layer], warmup, layer
        self._asked = layer._operation if warmup.tune is None else layer._operation.retuned(warmup.tune)
        self._operation = self._asked.retuned("auto") if warmup.tune in MEASURING else self._asked
        if warmup.max_rows is None:
            self._tops = sorted({row_class(rows) for rows in warmup.rows})
            self._samples = list(warmup.rows)
        else:
            self._tops = class_tops(warmup.max_rows)
            # Small and odd counts may take other kernels and copies than the buckets' largest.
            odd = [rows for rows in (2, 3, 5, warmup.max_rows - 1) if 0 < rows < warmup.max_rows]
            self._samples = bucket_tops(self._tops[-1], layer._has_quantized_weight()) + odd
        self._forward: list[tuple[Pass, bool]] = []
        self._programs: list[Program] = []

    def _passes(self, operation: Operation, rows: int) -> list[Pass]:
        each = self._foreseen
        return self._layer._passes(
            operation, rows, each.dtype, each.residual, each.out_dtype, each.train, each.accumulate
        )

    def to_tune(self) -> list[tuple[Problem, Tune]]:
        passes = [work for rows in self._samples for work in self._passes(self._asked, rows)]
        return [(product.problem, product.tune) for work in passes for product in work.products]

    def to_compile(self) -> list[tuple[Program, Device]]:
        for rows in dict.fromkeys([*self._samples, *self._tops]):
            passes = self._passes(self._operation, rows)
            if rows in self._tops and self._operation.has_classes:
                self._forward += zip(passes, (False, True))  # for inference, and then for training
            for work in passes if rows in self._samples else passes[:2]:
                decisions = work.decisions(load=False)
                fallbacks = [fallback_steps(each.problem, each.choice) for each in decisions if rows in self._samples]
                most = max((fallback.scratch_bytes for fallback in fallbacks), default=0)
                self._programs += [work.program([each.unloaded for each in decisions], most), *fallbacks]
        device = parse_device(self._layer.device)
        return [(program, device) for program in self._programs]

    def finish(self) -> None:
        device = parse_device(self._layer.device)
        with using(device):
            for launch in {each.kernel: each for p in self._programs for each in kernel_launches(p)}.values():
                with contextlib.suppress(UnsupportedError):  # the planner then takes another
                    launch.load(device)
        for work, train in self._forward:
            keep_class_pass(self._operation, work, train)
        most = max((program.scratch_bytes for program in self._programs), default=0)
        for layer in self.layers:
            layer._operation = self._operation
            layer._state_bytes, layer._is_built = max(layer._state_bytes, most), True
        if not device.is_host:
            for stream in self._streams(device):
                scratch.reserve(device, stream, most)

    def _streams(self, device: Device) -> set[int]:
        kinds = {operand.kind for operand in self._layer._operands().values()}
        if "quantized" in kinds and "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            kinds.add("torch")  # a quantized weight does not tell whose arrays will come
        return {framework_of(kind, device.ordinal).stream_getter(device.ordinal)() for kind in kinds}


def warm(wanted: Iterable[tuple[BaseLayer, WarmupSpec]]) -> None:
    groups: dict[Hashable, _Group] = {}
    for layer, warmup in wanted:
        key = layer._operation, warmup, *layer._operands().values()
        if key in groups:
            groups[key].layers.append(layer)
        else:
            groups[key] = _Group(layer, warmup)
    tune_all([each for group in groups.values() for each in group.to_tune()])
    compile_in_parallel([each for group in groups.values() for each in group.to_compile()])
    for group in groups.values():
        group.finish()
