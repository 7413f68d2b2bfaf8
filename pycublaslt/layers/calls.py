"""From the arrays of a layer's pass to its call.

A forward pass on evenly spaced rows is planned once for a whole class of row counts, and then only resized.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from .. import dtypes
from ..calls.call import Call
from ..calls.operands import Operand, Signature, common_device, describe
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, CacheMissError, UnsupportedError
from ..formats import AnyView
from ..planning.plan import views_of
from ..planning.planner import recent_calls, warm_calls
from ..planning.resizing import Resizer
from ..problem.rows import row_class
from ..quant import captures
from ..runtime.devices import Device
from ..runtime.programs import Program
from .operations.base import Operation
from .operations.passes import Pass

_ROW_ROLES = ("x", "out", "residual")  # they come first in a signature


class ClassPass:
    """A forward pass, planned for the largest count of a class."""

    def __init__(self, work: Pass) -> None:
        self.work = work
        self._resizers = [Resizer(each, product.tune) for each, product in zip(work.decisions(), work.products)]
        self._results = [(view.slot, view.shape[-1], view.dtype) for view in work.results]

    def program(self, rows: int) -> Program:
        return self.work.program([resizer.program(rows) for resizer in self._resizers], rows=rows)

    def results(self, leading: Sequence[int]) -> list[tuple[str, tuple[int, ...], DType]]:
        """Returns the slot, shape and type of each array to allocate, for an `x` with these axes before its last."""
        return [(slot, (*leading, columns), dtype) for slot, columns, dtype in self._results]


def _class_key(
    operation: Operation, device: Device, views: Mapping[str, AnyView], out_dtype: DType, train: bool
) -> tuple[Hashable, ...]:
    """Returns the cache key of a row class's pass, which is the same for the arrays of every library."""
    return operation.tune, operation, out_dtype, train, device, frozenset(views.items())


def keep_class_pass(operation: Operation, work: Pass, train: bool) -> ClassPass:
    key = _class_key(operation, work.device, work.given, work.views["out"].dtype, train)
    return warm_calls.get(key) or warm_calls.keep(key, ClassPass(work))


def _class_pass(
    operation: Operation, operands: Mapping[str, Operand], out_dtype: DType | None, train: bool
) -> ClassPass:
    device, views = common_device(operands), views_of(operands)
    if known := warm_calls.get(_class_key(operation, device, views, out_dtype or views["x"].dtype, train)):
        return known
    work = Pass(device, views)
    operation.forward(work, out_dtype, train)
    return keep_class_pass(operation, work, train)


def _spacing(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int] | None:
    """Returns the number of an array's rows and the stride between them, unless they are unevenly spaced."""
    rows, pitch = 1, 0
    for size, stride in zip(shape[-2::-1], strides[-2::-1]):
        if size != 1:
            if rows == 1:
                pitch = stride
            elif stride != rows * pitch:
                return None
            rows *= size
    return rows, pitch


def _without_rows(signature: Signature) -> tuple[int, Signature] | None:
    """Returns the row count, and the signature of matrices with its class's largest.

    None if no class serves these arrays.
    """
    x_shape = signature[0][2]
    if not x_shape or type(x_shape[-1]) is not int:  # torch.jit.trace gives sizes as tensors
        return None
    rows, facts = 0, list(signature)
    for index, (role, kind, shape, strides, element, *others) in enumerate(signature):
        if role not in _ROW_ROLES:
            break
        unit = 1 if kind == "torch" else element.itemsize
        if not shape or shape[:-1] != x_shape[:-1] or strides[-1] != unit or not (spacing := _spacing(shape, strides)):
            return None
        rows, pitch = spacing
        if rows == 1:
            pitch = shape[-1] * unit
        facts[index] = (role, kind, (row_class(rows), shape[-1]), (pitch, unit), element, *others)  # type: ignore[assignment]
    return (rows, tuple(facts)) if rows else None


def _call_of(
    work: Pass, program: Program, operands: Mapping[str, Operand], writes: Collection[str], in_torch_operator: bool
) -> Call:
    dense = [role for role, operand in operands.items() if role == "weight" and operand.kind == "torch"]
    on_capture = captures.recorder_for([product.problem for product in work.products], dense)
    return Call(program, work.device, operands, writes, work.results, work.in_place, in_torch_operator, on_capture)


def _planned_exactly(
    signature: Signature, assemble: Callable[[Pass], None], writes: Collection[str], in_torch_operator: bool
) -> Call:
    operands = describe(signature)
    work = Pass(common_device(operands), views_of(operands))
    assemble(work)
    program = work.program([decision.program for decision in work.decisions()])
    return _call_of(work, program, operands, writes, in_torch_operator)


def _from_its_class(
    operation: Operation, signature: Signature, out_dtype: DType | None, train: bool, in_torch_operator: bool
) -> Call | None:
    if not operation.has_classes or (found := _without_rows(signature)) is None:
        return None
    rows, largest = found
    key = operation.tune, operation, out_dtype, train, in_torch_operator, largest
    if (known := warm_calls.get(key)) is None:
        try:
            operands = describe(largest)
            planned = _class_pass(operation, operands, out_dtype, train)
            known = warm_calls.keep(
                key, (planned, _call_of(planned.work, Program(), operands, ["out"], in_torch_operator))
            )
        except (ArgumentError, ArgumentTypeError, CacheMissError, UnsupportedError):
            return None  # planning for the caller's own sizes succeeds, or names those in its error
    planned, template = known
    call = template.resized(planned.program(rows), planned.results(signature[0][2][:-1]))
    if signature[1][0] == "out":
        operands = describe(tuple(facts for facts in signature if facts[0] in _ROW_ROLES))
        call.check_overlaps_of({role: operand.array for role, operand in operands.items()})
    return call


def forward_call(
    operation: Operation, signature: Signature, out_dtype: DTypeLike, train: bool, in_torch_operator: bool = False
) -> Call:
    element = None if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
    key = operation, element, train, in_torch_operator, signature
    if call := recent_calls.get(key):
        return call
    if signature[0][0] != "x":
        raise ArgumentTypeError("x: got None; pass an array")
    call = _from_its_class(operation, signature, element, train, in_torch_operator)
    if call is None:
        assemble = functools.partial(operation.forward, out_dtype=element, train=train)
        call = _planned_exactly(signature, assemble, ["out"], in_torch_operator)
    return recent_calls.keep(key, call)


def backward_call(
    operation: Operation,
    signature: Signature,
    needs: tuple[str, ...],
    buffers: Collection[str],
    in_torch_operator: bool = False,
) -> Call:
    """Returns the call for a backward pass.

    `buffers` are the slots of the gradients for which the caller gave arrays.
    """
    key = operation.tune, operation, needs, in_torch_operator, signature
    if call := warm_calls.get(key):
        return call
    assemble = functools.partial(operation.backward, needs=needs)
    return warm_calls.keep(key, _planned_exactly(signature, assemble, buffers, in_torch_operator))
