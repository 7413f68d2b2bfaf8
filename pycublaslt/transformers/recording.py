"""Records torch's work as a CUDA graph, in a way that leaves other threads alone.

`torch.cuda.CUDAGraph` puts the process's random number generator into capture mode, so a thread that samples
meanwhile fails. It also reserves a new memory pool for each graph. The stream is therefore captured directly.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..calls import torch_private
from ..runtime import cuda
from ..runtime.devices import get_device
from ..runtime.graphs import Graph


@functools.cache
def _stream_for(device: torch.device, blas_handle: int) -> torch.cuda.Stream:
    """Returns the stream on which the thread with this cuBLAS handle records.

    torch keeps one cuBLAS workspace for each handle and stream, and hands the handle of an ended thread to a new one.
    So graphs that run at the same time never share a workspace, and the number of workspaces stays bounded.
    """
    runtime = cuda.runtime()
    stream = torch.cuda.ExternalStream(runtime.streamCreateWithFlags(runtime.streamNonBlocking), device)
    with torch.cuda.stream(stream):
        torch.cuda.current_blas_handle()  # which allocates the workspace outside any graph's pool
    return stream


class _Pool:
    """Memory of torch's allocator that only graphs use. It outlives them, so the next graph finds it reserved."""

    def __init__(self, device: torch.device) -> None:
        self._key = device.index, torch.cuda.graph_pool_handle()
        torch_private.begin_allocating_to_pool(*self._key)
        torch_private.end_allocating_to_pool(*self._key)
        cuda.release_with(self, torch_private.release_pool, *self._key)

    def __enter__(self) -> None:
        torch_private.begin_allocating_to_pool(*self._key)

    def __exit__(self, *exception: object) -> None:
        torch_private.end_allocating_to_pool(*self._key)
        torch_private.release_pool(*self._key)


# For each model, a pool for each stream on which it has been recorded.
pools: weakref.WeakKeyDictionary[nn.Module, dict[int, _Pool]] = weakref.WeakKeyDictionary()


class _CopyingAhead(TorchFunctionMode):
    """Makes a forward pass's copies from the CPU at once, on another stream, since a graph cannot hold them."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__()
        self._stream = stream
        self.copies: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_copy = func in (torch.tensor, torch.as_tensor, Tensor.to, Tensor.cuda) and bool(args)
        if not is_copy or any(getattr(each, "is_cuda", False) for each in torch_private.tree_leaves(args[0])):
            return func(*args, **kwargs)
        with torch.cuda.stream(self._stream):
            if not (result := func(*args, **kwargs)).is_cuda:
                return result
        self._stream.synchronize()
        self.copies.append(result)
        return result.clone()  # which the model may write to


class Recording:
    """The GPU work of one call of `function`, which has not run yet. Each `replay` overwrites the tensors in `result`.

    The memory of its temporary tensors belongs to `owner`, whose recordings in one thread must not run concurrently.
    With `copies_ahead`, the tensors that `function` copies from the CPU become constants of the graph. That slows
    the recording down.
    """

    result: Any

    def __init__(self, function: Callable[[], Any], owner: nn.Module, device: torch.device, copies_ahead: bool) -> None:
        self._device, self._constants = device, _CopyingAhead(torch.cuda.current_stream(device))
        with torch.cuda.device(device):
            stream = _stream_for(device, torch.cuda.current_blas_handle())
            known = pools.setdefault(owner, {})
            self._pool = known.get(stream.cuda_stream) or known.setdefault(stream.cuda_stream, _Pool(device))

            def work(_: int) -> None:
                with self._constants if copies_ahead else contextlib.nullcontext():
                    self.result = function()

            with torch.cuda.stream(stream), self._pool:
                self._graph = Graph(get_device(device.index), work, stream.cuda_stream)

    def replay(self) -> Any:
        """Launches the graph on torch's current stream, and returns `result`."""
        with torch.cuda.device(self._device):
            cuda.runtime().graphLaunch(self._graph.handle, torch.cuda.current_stream().cuda_stream)
        return self.result
