"""Launches the kernels of kernels/generate on torch's tensors, and on torch's current stream."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ... import dtypes
from ...calls import torch_private
from ...errors import UnsupportedError
from ...runtime import cuda
from ...runtime.compiler import Specialization
from ...runtime.devices import Device, get_device, using
from ...runtime.launch import Grid, KernelLaunch, compile_in_parallel, load_on_addresses
from .step import DecodeStep

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
WORKSPACE = ("workspace.parts", "workspace.counters")  # the pointers of generate/exchange.cuh


def device_of(tensor: Tensor) -> Device:
    return get_device(tensor.device.index)


def has_tensor_cores_for(tensor: Tensor) -> bool:
    """Whether a tensor has 16 bits, and is on a GPU of sm_80 or later."""
    return tensor.is_cuda and tensor.dtype in HALVES and device_of(tensor).architecture.has_mma


@functools.cache
def type_name(dtype: torch.dtype | None) -> str:
    """Returns a dtype's name in a kernel. None stands for an operand that is absent."""
    return "Absent" if dtype is None else "bool" if dtype is torch.bool else dtypes.dtype(dtype).kernel_name


def compile_together(kernels: Sequence[Specialization], device: Device) -> None:
    compile_in_parallel((KernelLaunch(kernel, Grid(1, 1), {}, {}).program(), device) for kernel in kernels)


def launch(
    kernel: Specialization,
    grid: Grid,
    device: Device,
    tensors: Mapping[str, Tensor | None],
    constants: Mapping[str, float],
    alpha: float = 1.0,
) -> None:
    """Runs a kernel. `tensors` and `constants` are by the names of its arguments, and a missing tensor is null."""
    pointers = dict.fromkeys(kernel.arguments.pointers, 0)
    pointers.update({name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None})
    with cuda.translated(), using(device):
        run = load_on_addresses(kernel, grid, tuple(constants.items()), device)
        run(pointers, torch_private.current_raw_stream(device.ordinal), alpha, 0.0)


def has_clusters(device: Device) -> bool:
    return device.architecture.has_clusters


def launch_teams(
    kernel_for: Callable[[bool], Specialization],
    grid: Grid,
    part_bytes: int,
    step: DecodeStep,
    tensors: Mapping[str, Tensor | None],
    constants: Mapping[str, float],
) -> None:
    """Runs a kernel whose blocks form teams of `grid.cluster`, to which each block contributes `part_bytes`.

    `kernel_for` takes whether the teams are clusters. Where they cannot be, they meet in a workspace.
    """
    device = device_of(step.position)
    if has_clusters(device):
        try:
            return launch(kernel_for(True), grid, device, tensors, constants)
        except UnsupportedError:  # a MIG slice may have too few SMs side by side
            pass
    parts = step.position.new_empty(grid.blocks * part_bytes, dtype=torch.uint8)
    workspace = dict(zip(WORKSPACE, (parts, step.counters(grid.blocks // grid.cluster))))
    launch(kernel_for(False), grid._replace(cluster=1), device, {**tensors, **workspace}, constants)
