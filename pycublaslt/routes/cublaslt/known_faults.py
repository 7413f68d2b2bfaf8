"""Faults of cuBLASLt that concern only some versions or GPUs, as plain data. docs/architecture.md lists the guards."""

import os
from typing import NamedTuple

from ... import binding
from ...runtime.devices import Device

_NEVER = 1 << 31


class Platform(NamedTuple):
    device: Device
    version: int  # cuBLASLt's
    is_shared: bool = False  # this process may have only a part of the GPU, under MPS

    @classmethod
    def of(cls, device: Device) -> "Platform":
        limited = os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100") not in ("100", "")
        return cls(device, binding.version(), limited or device.under_mps)


class Fault(NamedTuple):
    """A field that is left out narrows nothing."""

    number: str  # in NVIDIA's release notes
    effect: str
    since: int = 0
    fixed_in: int = _NEVER
    capabilities: tuple[tuple[int, ...], ...] = ((),)  # each a major version, or a major and a minor
    model: str = ""  # a part of the GPU's name
    only_shared: bool = False
    patched_in: tuple[int, ...] = ()  # earlier releases with the fix, each for its own minor version

    def concerns(self, platform: Platform) -> bool:
        device = platform.device
        return (
            self.since <= platform.version < self.fixed_in
            and not any(
                patch <= platform.version and patch // 100 == platform.version // 100 for patch in self.patched_in
            )
            and any(device.capability[: len(each)] == each for each in self.capabilities)
            and self.model in device.model
            and (platform.is_shared or not self.only_shared)
        )


TENSOR_MEMORY = Fault(
    "5807900",
    "it can be wrong beside a kernel that uses Tensor Memory",
    120800,
    130300,
    ((10,), (11,)),
    patched_in=(120805, 120902, 130101, 130202),
)
WIDE_CLUSTERS = Fault("6862950", "it is wrong in clusters of 4 or more under MPS", 120603, _NEVER, ((9,),), "", True)
CAPTURE = Fault("6288786", "its heuristic spoils the capture of a blocking stream", 130501, 130601)
SHARED_INPUT = Fault("6040940", "it reads beyond a small input that a batch shares", 130100, 130601, ((12, 0), (12, 1)))
INT8 = Fault("CUB-8874", "INT8 GEMMs can be wrong", fixed_in=130002)
FP8_ON_GEFORCE = Fault("5846563", "FP8 GEMMs can make illegal accesses", fixed_in=130300, model="GeForce")
HALVES_ON_SPARK = Fault("5846563", "16-bit GEMMs can make illegal accesses", fixed_in=130300, model="GB10")
LONG_VECTOR = Fault("CUB-10445", "a long matrix-vector product with beta can be wrong", 130600, 130601, ((12,),))
# NVIDIA listed it for 12.2, without a number or a fix. It is absent from 13.1.
BIAS_OF_BATCH = Fault("", "with an activation, every GEMM of a batch gets the first one's bias", fixed_in=130100)
