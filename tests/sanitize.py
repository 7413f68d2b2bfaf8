"""Runs every kernel family under compute-sanitizer, on ragged sizes and arrays of exactly their own size."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy
from oracle import random
from weights import random_codes, tiled

import pycublaslt as lt
from pycublaslt.runtime import compiler

OURS = [
    "--kernel-name",
    "regex=^(decode|prefill|dequantize|finish|gradient|gather_|(un)?pack_codes|quantize_|loss_scale|control)",
]
EVERY_FAMILY = ["dense", "narrow", "wide", "prefill"]
# A tool, what it runs, and whether it must be clean. racecheck reports hazards across `__syncthreads` in a block that
# used named barriers before it. "control" shows that on a kernel without a race, and "wide, unnamed" is the wide form
# of the decode kernel with its one named barrier replaced.
CHECKS = [
    ("memcheck", EVERY_FAMILY, True),
    ("synccheck", EVERY_FAMILY, True),
    ("racecheck", ["dense", "narrow"], True),
    ("racecheck", ["prefill"], True),
    ("racecheck", ["wide, unnamed"], True),
    ("racecheck", ["control, unnamed"], True),
    ("racecheck", ["control"], False),
    ("racecheck", ["wide"], False),
]
NAMED_BARRIER = b"""asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(WARPS_N * 32) : "memory")"""
CONTROL = """extern "C" __global__ void control(int* out, int turns) {
  __shared__ int values[256];
  const int team = threadIdx.x / 64;
  for (int turn = team; turn < turns; turn += 4) BARRIER;
  values[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = values[255 - threadIdx.x];
}"""
POLICIES = [
    lt.PerGroupInt4(32, symmetric=False),
    lt.PerChannelFp8(),
    lt.PerGroupFp4(16),
    lt.QuantPolicy("int8", None, True),
]


def array(*shape):
    return cupy.asarray(random(shape, "bf16"))


def dense():
    for (m, n, k), precision in (((67, 35, 19), None), ((1100, 64, 256), "fp8"), ((67, 35, 19), "fp8")):
        up = lt.Linear(array(n, k), array(n), activation="gelu", precision=precision)
        mlp = lt.MLP(up, lt.Linear(array(k, n), array(k), precision=precision))
        grads = mlp.backward(array(m, k), mlp.forward_train(array(m, k), residual=array(m, k))[1])
    scaler = lt.LossScaler()
    scaler.update(scaler.unscale(grads))
    for block in ((1, 128), (128, 128)):
        lt.quantize_blocks(array(130, 264), block=block)


def quantized(rows, shapes=((4100, 328), (101, 4304)), policies=POLICIES):
    for index, policy in enumerate(policies):
        n, k = shapes[index % 2]
        lt.quantize(array(70, 301), policy).unpack()
        parts = random_codes(policy, n, k, reordered=index == 3)
        weight = lt.QuantizedWeight.from_codes(policy, **parts).to("cuda")
        arrays = {
            "a": array(rows, k),
            "b": weight.T,
            "bias": array(n),
            "residual": array(rows, n),
            "activation": "silu",
        }
        choices = lt.plan_matmul(**arrays).candidates()
        ours = [choice for choice in choices if choice["route"] == "decode"]
        for choice in (ours[0], ours[-2], ours[-1], choices[len(ours)]):
            lt.matmul(**arrays, tune=choice)


def prefill():
    """One tiling with a split, and one with several tiles for each block; stored directly, and through a map."""
    for index, policy in enumerate(POLICIES):
        weight = lt.QuantizedWeight.from_codes(policy, **random_codes(policy, 4100 + index % 2 * 4, 328)).to("cuda")
        n, precision = weight.shape[0], "fp8" if index in (1, 2) else None
        for rows, tiling in ((41, (2, 32, 2)), (171, (2, 32, 1))):
            arrays = {
                "a": array(rows, 328),
                "b": weight.T,
                "bias": array(n),
                "residual": array(rows, n),
                "precision": precision,
            }
            found = lt.plan_matmul(**arrays).candidates()
            for choice in (*tiled(*tiling)(found), next(each for each in found[::-1] if "wide" not in each)):
                lt.matmul(**arrays, tune=choice)


def wide_without_named_barriers():
    """Every team has as many turns at this K, so a barrier for the whole block can stand in for a team's."""
    sources = compiler._sources("decode.cu")
    assert sources["decode_copies.cuh"].count(NAMED_BARRIER) == 1
    sources["decode_copies.cuh"] = sources["decode_copies.cuh"].replace(NAMED_BARRIER, b"__syncthreads()")
    quantized(13, [(101, 2048), (4100, 2048)], POLICIES[:2])


def control(barrier):
    source = CONTROL.replace("BARRIER", barrier.decode().replace("WARPS_N", "2"))
    for turns in (8, 9):
        cupy.RawKernel(source, "control")((1,), (256,), (cupy.empty(256, "i4"), cupy.int32(turns)))


PARTS = {
    "prefill": prefill,
    "dense": dense,
    "narrow": lambda: quantized(1),
    "wide": lambda: quantized(13),
    "wide, unnamed": wide_without_named_barriers,
    "control": lambda: control(NAMED_BARRIER),
    "control, unnamed": lambda: control(b"__syncwarp()"),
}


def run_check(check):
    tool, parts, judged = check
    options = [
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--report-api-errors",
        "no",
        *(OURS if tool != "memcheck" else []),
    ]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, __file__, *parts], capture_output=True, text=True
    )
    lines = (done.stdout + done.stderr).splitlines()
    print(f"{tool}, {' and '.join(parts)}:", *(lines[:40] if done.returncode else []), *lines[-1:], sep="\n  ")
    return judged and done.returncode != 0


if __name__ == "__main__":
    if sys.argv[1:]:
        cupy.cuda.set_allocator(None)
        for part in sys.argv[1:]:
            PARTS[part]()
        cupy.cuda.runtime.deviceSynchronize()
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda part: subprocess.run([sys.executable, __file__, part], check=True), PARTS))  # compiles
            sys.exit(any(list(pool.map(run_check, CHECKS))))
