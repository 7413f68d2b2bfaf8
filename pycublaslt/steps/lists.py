"""The kernels for batches whose matrices each have an address of their own.

A list's view has its arrays' strides after one batch axis, and `item_slot` names each array's slot. The addresses
reach the GPU as a kernel's arguments, so that a graph keeps them, and no call waits for a copy from the CPU.
"""

import functools
import math

from ..dtypes import DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import BumpAllocator, Program, Ready
from ..views import View, alignment_of, ceil_div, item_slot
from .step import runs_down

_THREADS = 256  # as in kernels/lists/. One launch also takes as many addresses
_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}
_COPY_SIZES = ("total", "rows", "columns", "words", "row_step", "column_step")
COPY_ARGUMENTS = Arguments(("table", "stack"), of_type("i64", *_COPY_SIZES))


@functools.cache
def address_arguments(given: int, axes: int) -> Arguments:
    names = [f"{name}[{axis}]" for name in ("sizes", "steps") for axis in range(axes)]
    return Arguments(["table", *(f"given[{index}]" for index in range(given))], of_type("i64", "count", *names))


def _address_launch(
    table: View, given: list[View], room: int, sizes: tuple[int, ...], steps: tuple[int, ...]
) -> KernelLaunch:
    arguments, count = address_arguments(room, len(sizes)), table.shape[0]
    return KernelLaunch(
        Specialization.of("addresses", arguments, given=room, axes=len(sizes)),
        Grid(ceil_div(count, _THREADS), _THREADS),
        dict(zip(arguments.pointers, (table, *given))),
        dict(zip(arguments.constants, (count, *sizes, *steps))),
        number=0.0,
    )


def addresses(view: View, is_listed: bool, scratch: BumpAllocator) -> tuple[View, Program]:
    """Returns a table in the workspace with the addresses of a batch's matrices, and the program that fills it."""
    table = scratch.take(DType.INT32, (count := math.prod(view.shape[:-2]), 2))
    if not is_listed:
        return table, _address_launch(table, [view], 1, view.shape[:-2], view.steps[:-2]).program(scratch.size)
    items = [view._replace(slot=item_slot(view.slot, index)) for index in range(count)]
    launches = [
        _address_launch(table.narrow(0, first, _THREADS), items[first : first + _THREADS], _THREADS, (1,), (0,))
        for first in range(0, count, _THREADS)
    ]
    return table, Program(tuple(launches), scratch.size)


def stack_for(listed: View) -> View:
    """Returns a dense array for a list's matrices, which lie in it as they do in the list."""
    if runs_down(listed):
        return stack_for(listed.T).T
    return View.dense(listed.slot, listed.dtype, listed.shape)._replace(conjugated=listed.conjugated)


def copy_program(listed: View, to_list: bool, device: Device) -> Program:
    """Copies a list into its `stack_for`, or back."""
    if not listed.size:
        return Program()
    listed = listed.T if runs_down(listed) else listed
    stack = stack_for(listed)
    if device.is_host:
        return _copy_on_host(listed, stack, to_list)
    (count, rows, columns), (_, row_step, column_step), run = listed.shape, listed.steps, listed.dtype.itemsize
    if column_step == run:
        run, columns, column_step = run * columns, 1, 0
    word = alignment_of(listed.alignment, run, row_step, column_step)
    table, filling = addresses(listed, True, BumpAllocator())
    sizes = (total := count * rows * columns * run // word), rows, columns, run // word, row_step, column_step
    kernel = Specialization.of("copy_listed", COPY_ARGUMENTS, word_t=_WORDS[word], to_list=to_list)
    grid, pointers = Grid(ceil_div(total, _THREADS), _THREADS), {"table": table, "stack": stack}
    copying = KernelLaunch(kernel, grid, pointers, dict(zip(_COPY_SIZES, sizes)), number=0.0)
    return Program.chain([filling, copying.program()])


def _copy_on_host(listed: View, stack: View, to_list: bool) -> Program:
    def copy(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        for index, stacked in enumerate(stack.at(pointers[stack.slot])):
            (item,) = listed.narrow(0, 0, 1).at(pointers[item_slot(listed.slot, index)])
            source, target = (stacked, item) if to_list else (item, stacked)
            target[...] = source

    return Program((Ready(copy),))
