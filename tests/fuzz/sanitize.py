"""Runs every kernel family under compute-sanitizer, on ragged sizes and arrays of exactly their own size."""

import functools
import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cupy
import numpy as np

import pycublaslt as lt
from pycublaslt.calls import operands
from pycublaslt.routes import own_kernels
from pycublaslt.runtime import compiler
from pycublaslt.steps.microscaling import TileScales
from pycublaslt.views import View
from tests.support.backends import Cuda, told
from tests.support.experts import random_stack, routing
from tests.support.oracle import random
from tests.support.weights import random_codes, tiled

OURS = "regex=^(" + "|".join(path.stem for path in compiler.SOURCE_DIR.glob("*/*.cu")) + ")"
SECONDS = 300
THIS_SCRIPT = [sys.executable, "-m", "tests.fuzz.sanitize"]
# racecheck misreads some barriers, so it also gets kernels with plainer ones. docs/testing.md has the reasons.
NO_NAMED_BARRIER = (
    "decode/decode.cu",
    (
        "decode/copies.cuh",
        'asm volatile("bar.sync %0, %1;" : : "r"(team + 1), "n"(WARPS_N * 32) : "memory")',
        "__syncthreads()",
    ),
)
EVERY_LANE_ARRIVES = (
    "prefill/prefill.cu",
    ("ptx/barriers.cuh", "if (threadIdx.x % 32 == 0) asm", "asm"),
    ("prefill/ring.cuh", ", 4 * WARPGROUPS);", ", 128 * WARPGROUPS);"),
    ("prefill/tiling.cuh", ", 4 * WARPGROUPS);", ", 128 * WARPGROUPS);"),
    ("prefill/tiling.cuh", ", EPILOGUE_WARPS);", ", EPILOGUE_THREADS);"),
    ("prefill/copies.cuh", "if (warp) barrier_arrive_warp", "if (!copies) barrier_arrive_warp"),
    ("prefill/prefill.cu", '"barrier.cluster.wait;"', '""'),
    ("prefill/prefill.cu", "barrier.cluster.arrive.relaxed;", "barrier.cluster.arrive; barrier.cluster.wait;"),
)
POLICIES = [
    lt.PerGroupInt4(32, symmetric=False),
    lt.PerChannelFp8(),
    lt.PerGroupFp4(16),
    lt.PerGroupNf4(),
    lt.QuantPolicy("int8", None, True),
]


def array(*shape):
    return cupy.asarray(random(shape, "bf16"))


def product(weight, rows):
    n, k = weight.shape
    return {"a": array(rows, k), "b": weight.T, "bias": array(n), "residual": array(rows, n), "activation": "silu"}


def dense():
    for (m, n, k), precision in (((67, 35, 19), None), ((1100, 64, 256), "fp8"), ((67, 35, 19), "fp8")):
        up = lt.Linear(array(n, k), array(n), activation="gelu", precision=precision)
        mlp = lt.MLP(up, lt.Linear(array(k, n), array(k), precision=precision))
        grads = mlp.backward(array(m, k), mlp.forward_train(array(m, k), residual=array(m, k))[1])
    for dtype in ("complex64", "complex128"):
        a, b, c, bias = (cupy.asarray(random(shape, dtype)) for shape in ((2, 67, 19), (19, 35), (67, 1), (35,)))
        arrays = {"a": lt.conjugated(a), "b": b, "c": lt.conjugated(c), "beta": 2j, "bias": bias}
        for choice in {each["pad"]: each for each in lt.plan_matmul(**arrays).candidates()}.values():
            lt.matmul(**arrays, tune=choice)
    scaler = lt.LossScaler()
    scaler.update(scaler.unscale(grads))
    for block in ((1, 128), (128, 128)):
        lt.quantize_blocks(array(130, 264), block=block)
    lt.quantize_rows(array(8272, 24).T)
    on_five_multiprocessors(lt.quantize_rows, array(2064, 168).T)


def plans():
    single = cupy.ones(1, "f4")
    for name in ("mxfp8", "mxfp4", "nvfp4"):
        (a, a_scale, *_), (w, w_scale, *_) = (lt.quantize_blocks(array(size, 86), name) for size in (67, 35))
        lt.matmul(a, w.T, a_scale=a_scale, b_scale=w_scale.T, alpha=single, amax_out=cupy.ones(1, "f4"))
    for (m, n, k), activation in itertools.product(((67, 35, 19), (64, 32, 48)), (None, "relu")):
        a, b, out = ([array(*shape) for _ in range(259)] for shape in ((m, k), (k, n), (m, n)))
        lt.matmul(a, b, c=out, beta=single, out=out, activation=activation)
        lt.matmul(array(3, m, k), array(3, k, n), bias=array(3, 1, n), activation=activation)
    for size in (1027, 70001):
        lt.matmul(cupy.ones(size), cupy.ones(size))
    views = {
        "source": View.dense("source", lt.DType.E8M0, (131, 7)),
        "out": View.dense("out", lt.DType.E8M0, (1, 2048)),
    }
    arrays = {role: cupy.zeros(view.size, "u1") for role, view in views.items()}
    device = operands.get_device(0)
    TileScales(views).program(device).load(device)({role: each.data.ptr for role, each in arrays.items()}, 0, 1.0, 0.0)
    cupy.cuda.runtime.deviceSynchronize()


def quantized(rows, shapes=((4100, 328), (101, 4304)), policies=POLICIES):
    for index, policy in enumerate(policies):
        lt.quantize(array(70, 301), policy, scaling="best").unpack()
        lt.quantize(array(70, 301), policy, hessian=np.eye(301) + 0.5).unpack()
        parts = random_codes(policy, *shapes[index % len(shapes)], reordered=index == 3)
        arrays = product(lt.QuantizedWeight.from_codes(policy, **parts).to("cuda"), rows)
        choices = lt.plan_matmul(**arrays).candidates()
        ours = [choice for choice in choices if choice["route"] == "decode"]
        for choice in (ours[0], ours[-2], ours[-1], choices[len(ours)]):
            lt.matmul(**arrays, tune=choice)


def prefill(index, dequantized=True):
    """One tiling with a split, and one with several tiles for each block; stored directly, or through a map."""
    policy, n, precision = POLICIES[index], 132 + index % 2 * 4, "fp8" if index in (1, 2) else None
    weight = lt.QuantizedWeight.from_codes(policy, **random_codes(policy, n, 840)).to("cuda")
    for rows, tiling in ((41, (2, 32, 2)), (171, (2, 32, 1))):
        arrays = product(weight, rows) | {"precision": precision}
        found = lt.plan_matmul(**arrays).candidates()
        for choice in (*tiled(*tiling)(found), *[each for each in found if "wide" not in each][-1:] * dequantized):
            lt.matmul(**arrays, tune=choice)
    if index < 2:
        gated_rows(171, 840, precision=precision)
    if precision:  # the norm's kernel is then the quantizer too
        normed = lt.Linear(weight, norm=lt.RMSNorm(array(840)), precision=precision)
        choice = next(each for each in normed.plan(171).candidates() if "wide" not in each)
        lt.linear(array(171, 840), weight, norm=normed.norm, precision=precision, tune=choice)


def gated(policy, n, k, **options):
    def half(seed, activation):
        weight = (
            lt.QuantizedWeight.from_codes(policy, **random_codes(policy, n, k, seed=seed)).to("cuda")
            if policy
            else array(n, k)
        )
        return lt.Linear(weight, array(n), activation=activation, **options)

    return half(0, "silu"), half(1, None)


def gates_and_norms():
    """The steps of their own, forward and backward, and the decode kernel with one row."""
    for policy, n, k in ((None, 35, 19), (POLICIES[0], 104, 4304), (POLICIES[1], 2056, 328)):
        halves, norm = gated(policy, n, k), lt.RMSNorm(array(k))
        lt.Gated(*halves, norm=norm)(array(1, k))
        norm(array(3, k))
        if not policy:
            layer = lt.Gated(*halves)
            layer.backward(array(3, n), layer.forward_train(array(3, k))[1])
    in_fp8 = functools.partial(lt.Linear, precision="fp8")
    mlp = lt.MLP(lt.Gated(in_fp8(array(144, 48), activation="silu"), in_fp8(array(144, 48))), in_fp8(array(48, 144)))
    mlp.backward(array(131, 48), mlp.forward_train(array(131, 48))[1])
    lt.RMSNorm(array(8200))(array(2, 8200))


def gated_rows(rows, k, **options):
    lt.Gated(*gated(POLICIES[0], 104, k, **options), norm=lt.RMSNorm(array(k)))(array(rows, k))


def dense_rows(rows):
    """On our kernels. The first layer's result is the second one's weight."""
    written = lt.Linear(array(328, 200), activation="silu")(array(101, 200))
    lt.Linear(written, array(101), norm=lt.RMSNorm(array(328)))(array(rows, 328), residual=array(rows, 101))
    lt.Gated(*gated(None, 101, 328))(array(rows, 328))


def dense_training():
    mlp = lt.MLP(lt.Linear(array(328, 200), array(328), activation="silu"), lt.Linear(array(136, 328)))
    mlp.backward(array(171, 136), mlp.forward_train(array(171, 200))[1])
    lt.Linear(array(200, 136).T, precision=lt.AMPConfig(batch_invariant=True))(array(1, 200))


def dense_kernels():
    with mock.patch.object(own_kernels, "FEWEST_DENSE_ELEMENTS", 0):
        dense_rows(1), dense_rows(13), dense_rows(41), on_five_multiprocessors(dense_training)


def stack(policy, shape, **options):
    return random_stack(Cuda(), policy, 5, *shape, **options)[0] if policy else array(5, *shape)


def experts():
    """With ids that name no expert. A column order needs a copy of the rows. The counts take each grouped kernel."""
    for policy, options in ((None, {}), (POLICIES[0], {"order_seed": 0}), (POLICIES[1], {})):
        stacks = (stack(policy, shape, **options) for shape in ((72, 648), (72, 648), (648, 72)))
        layer = lt.Experts(*stacks, down_bias=array(5, 648))
        for tokens in (1, 3, 137):
            ids, weights = routing(tokens, 3, 8)
            layer(*(inputs := (array(tokens, 648), cupy.asarray(ids - 1), cupy.asarray(weights))))
        layer.backward(*layer.forward_train(*inputs))
    if operands.get_device(0).architecture.has_wgmma:
        stacks = (stack(POLICIES[0], shape) for shape in ((72, 200), (72, 200), (200, 72)))
        lt.Experts(*stacks, precision=lt.AMPConfig("fp8", batch_invariant=True))(array(137, 200), *inputs[1:])
    arrays = {"a": array(37, 72), "b": array(3, 101, 72).swapaxes(1, 2), "offsets": cupy.asarray([9, -4, 1 << 40])}
    for choice in {each["route"]: each for each in lt.plan_matmul(**arrays).candidates()}.values():
        lt.grouped_matmul(**arrays, tune=choice)


def generating():
    from tests.fuzz import generating  # which needs torch and transformers

    for seed in range(6):
        generating.attention_case(seed, "cuda", (0, 130))
        generating.router_case(seed, "cuda")
        generating.sampling_case(seed, "cuda", steps=2)


def training():
    import torch

    import pycublaslt.torch as ltt

    for rows, width in ((67, 35), (131, 328)):
        layer = lt.Linear(array(24, width), norm=lt.RMSNorm(array(width)))
        layer.backward(array(rows, 24), layer.forward_train(array(rows, width))[1])
        lt.grouped_matmul(array(rows, width).T, array(rows, 264), cupy.asarray([9, -4, 50, 1 << 40]))
        x, weight = (torch.from_dlpack(array(size, width)).requires_grad_() for size in (rows, 101))
        ltt.linear_cross_entropy(x, weight, torch.arange(rows, device="cuda") * 3 - 9).backward()
    arrays = {"a": array(700, 200), "b": array(328, 200).T, "activation": "silu"}
    with mock.patch.object(own_kernels, "FEWEST_DENSE_ELEMENTS", 0):
        for choice in tiled(2, 128, 1, 2)(lt.plan_matmul(**arrays).candidates()):
            lt.matmul(**arrays, tune=choice)


def on_five_multiprocessors(work, *arguments, facts=(), **options):
    """So that a product small enough for racecheck still gives each block several tiles."""
    with mock.patch.object(operands, "get_device", told(multiprocessors=5, **dict(facts))):
        work(*arguments, **options)


def mma_prefill():
    for index, policy in enumerate(POLICIES):
        weight = lt.QuantizedWeight.from_codes(policy, **random_codes(policy, 132 + index % 2 * 4, 840)).to("cuda")
        for rows in (41, 171):
            arrays = product(weight, rows)
            choice = lt.plan_matmul(**arrays).choice
            for split in (1, 4):
                lt.matmul(**arrays, tune=choice | {"settings": choice["settings"] | {"split": split}})
    gated_rows(171, 840)
    for weight in (array(101, 200), array(200, 104).T):
        lt.Linear(weight, precision=lt.AMPConfig(batch_invariant=True))(array(41, 200))


def without_wgmma(work):
    """Plans as for sm_80, and compiles for the real GPU."""
    real = compiler.architecture(operands.get_device(0).capability)
    with mock.patch.object(compiler, "architecture", lambda capability: real):
        on_five_multiprocessors(work, facts={"capability": (8, 0)})


def wide(k=840, *arguments):
    quantized(13, *arguments)
    gated_rows(13, k)


def edited(edits, work, *arguments):
    """`edits` are for one kernel: its file, then a header, an old text and a new one for each."""
    sources = compiler._sources(edits[0])
    for header, old, new in edits[1:]:
        assert old.encode() in sources[header], old
        sources[header] = sources[header].replace(old.encode(), new.encode())
    work(*arguments)


PREFILLS = {f"prefill {index}": functools.partial(on_five_multiprocessors, prefill, index) for index in range(4)}
FAMILIES = {"dense": dense, "narrow": lambda: quantized(1), "wide": wide, "gates and norms": gates_and_norms}
FAMILIES |= PREFILLS | {"dense kernels": dense_kernels, "experts": lambda: on_five_multiprocessors(experts)}
FAMILIES |= {"mma prefill": lambda: without_wgmma(mma_prefill), "mma experts": lambda: without_wgmma(experts)}
FAMILIES |= {"plans": plans, "generating": generating, "training": lambda: on_five_multiprocessors(training)}
# Every team has as many turns at a K of 2048, so a barrier for the whole block can stand in for a team's.
EDITED = {"wide, edited": lambda: edited(NO_NAMED_BARRIER, wide, 2048, [(101, 2048), (4100, 2048)], POLICIES[:2])}
# Under racecheck, a cuBLASLt kernel with clusters faults if the filter leaves it out. Dequantizing leads to one.
for name, work in PREFILLS.items():
    EDITED[f"{name}, edited"] = functools.partial(
        edited, EVERY_LANE_ARRIVES, functools.partial(work, dequantized=False)
    )
PARTS = FAMILIES | EDITED
CHECKS = [("memcheck", [*FAMILIES]), ("synccheck", [*FAMILIES])]
CHECKS += [
    ("racecheck", [part]) for part in PARTS if part not in (*PREFILLS, "dense kernels", "experts", "training", "plans")
]


def is_the_false_report(tool, parts, lines):
    accesses = [line for line in lines if " access at " in line]
    known = accesses and all(re.search(r" (add_quads|share_sums|barrier_init|barrier_expect)\b", a) for a in accesses)
    return tool == "racecheck" and parts in (["wide"], ["generating"]) and known


def fails(check):
    tool, parts = check
    options = ["--tool", tool, "--error-exitcode", "86", "--report-api-errors", "no"]
    options += ["--kernel-name", OURS] * (tool != "memcheck")
    # synccheck's own count of a kernel's mbarriers can be too low, and the kernel then fails to run.
    options += ["--num-cuda-barriers", "128"] * (tool == "synccheck")
    command = ["timeout", str(SECONDS), "compute-sanitizer", *options, *THIS_SCRIPT, *parts]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = (done.stderr + done.stdout).splitlines()
    failed = "finished" not in lines or bool(done.returncode and not is_the_false_report(tool, parts, lines))
    print(
        f"{tool}, {', '.join(parts)}: {'FAILED' if failed else 'passed'}", *lines[-60 if failed else -1 :], sep="\n  "
    )
    return failed


if __name__ == "__main__":
    if sys.argv[1:]:
        cupy.cuda.set_allocator(None)
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        plain = compiler._options
        compiler._options = lambda kernel, arch: [*plain(kernel, arch), "-lineinfo"]
        for part in sys.argv[1:]:
            PARTS[part]()
        cupy.cuda.runtime.deviceSynchronize()
        print("finished")
    else:
        with ThreadPoolExecutor() as pool:
            compiling = functools.partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
            list(pool.map(compiling, ([*THIS_SCRIPT, part] for part in PARTS)))
            sys.exit(any(list(pool.map(fails, CHECKS))))
