"""Runs another GPU's code on a Hopper GPU, if EMULATED_GPU is 80, 89 or 120. docs/testing.md says what that can show.

The planner sees that GPU's capability and shared memory. NVRTC writes that GPU's PTX, and nvJitLink assembles it for
Hopper. cuBLASLt still runs its Hopper kernels.
"""

import os
import re

SHARED_KIB = {80: 163, 89: 99, 120: 99}
EMULATED = int(os.environ.get("EMULATED_GPU") or 0)


class _PtxCompiler:
    """NVRTC, with PTX in the cubin's place."""

    def __init__(self, nvrtc):
        self._nvrtc = nvrtc

    def __getattr__(self, name):
        return getattr(self._nvrtc, name.replace("CUBIN", "PTX"))


def _assembled_for_hopper(ptx):
    from cuda.bindings import nvjitlink

    ptx = re.sub(rb"\.target sm_1\d\d", b".target sm_90", ptx)  # a newer target would be refused
    linker = nvjitlink.create(2, ["-arch=sm_90", "-no-cache"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    finally:
        nvjitlink.destroy(linker)


def emulate(number):
    """Must come before the process first asks for its GPU."""
    from pycublaslt.runtime import compiler, devices

    query_gpu, compile_cubin, started_nvrtc = devices.query_gpu, compiler.compile_cubin, compiler._started_nvrtc
    told = {
        "model": f"emulated sm_{number}",
        "capability": divmod(number, 10),
        "shared_bytes": SHARED_KIB[number] << 10,
    }

    def described(ordinal):
        real = query_gpu(ordinal)
        assert real.capability == (9, 0), "only a Hopper GPU can emulate the others"
        return real._replace(**told)

    def compiled(kernel, arch, *options):
        ptx, log = compile_cubin(kernel, arch, *options)
        return _assembled_for_hopper(ptx), log

    devices.query_gpu, compiler.compile_cubin = described, compiled
    compiler.architecture = lambda capability: "compute_{}{}".format(*capability)
    compiler._started_nvrtc = lambda: _PtxCompiler(started_nvrtc())
