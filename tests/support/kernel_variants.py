"""For each kernel, specialisations that cover every pair of its settings' values."""

import itertools
import random
import re

import pytest

from pycublaslt import DType, QuantPolicy, dtype
from pycublaslt.formats import DenseFormat, Format, ScaleLimits, code_settings
from pycublaslt.functions import loss_scaler
from pycublaslt.policies import CODES, GROUP_SIZES, SCALE_TYPES, Code
from pycublaslt.precision import AMPConfig
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.quant import assembly, panels, quantizer, steps
from pycublaslt.routes import ROUTES, dot
from pycublaslt.routes.cublaslt import coefficients
from pycublaslt.routes.decode import route as decode
from pycublaslt.routes.decode.tilings import ROW_CLASSES, tilings
from pycublaslt.routes.epilogue import Epilogue
from pycublaslt.routes.grouped import launching
from pycublaslt.routes.mma import route as mma
from pycublaslt.routes.mma.tilings import ranking
from pycublaslt.routes.prefill import route as prefill
from pycublaslt.routes.prefill.tilings import Arithmetic, schedules
from pycublaslt.runtime.compiler import Specialization
from pycublaslt.runtime.devices import Device
from pycublaslt.steps import (
    amax,
    cross_entropy,
    finish,
    finish_complex,
    gate,
    gradient,
    grouped_outer,
    lists,
    microscaling,
    norm,
    norm_gradient,
    quantize,
    quantize_gate,
    routing,
)
from pycublaslt.steps.activations import ACTIVATIONS
from pycublaslt.steps.gate import CLAMP_MODES, Clamps
from pycublaslt.views import View

KINDS = [code for code in CODES if code != "bnb_fp4"]  # which differs from nf4 only in its constants
FLOATS = ["float", "__half", "__nv_bfloat16"]
BYTES = ["__nv_fp8_e4m3", "__nv_fp8_e5m2", "i8", "u8"]
ADDEND = ["Absent", "__nv_bfloat16", "double"]
SCALE = ["Absent", "float"]
# The most shared memory that one block can have.
SHARED_KIB = {"sm_80": 163} | dict.fromkeys(("sm_90a", "sm_100", "sm_103"), 227)
SHARED_KIB |= dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 99)

QUANTIZER = {"source_t": FLOATS, "codes_t": BYTES[:3], "largest_code": (448,), "vectorized": (0, 1), "bytewise": (0, 1)}

WEIGHT = {
    "code": KINDS,
    "group": (0, 16, 32, 64, 128),
    "scale_t": FLOATS,
    "zero_points": (0, 1),
    "factors": (0, 1),
}

GROUPED_EPILOGUE = {
    **dict.fromkeys(("bias_t", "up_bias_t", "side_t", "second_t"), ("Absent", "__half")),
    "out_t": FLOATS[::2],
    "real": ["float", "double"],
    "activation": (0, 3),
    **dict.fromkeys(("gated", "side", "strided", "two_weights", "bytewise"), (0, 1)),
}
GROUPED = {
    "code": [*KINDS, "dense"],
    "group": (None, 16, 128),
    "zero_points": (False, True),
    "activations": (DType.BF16, DType.FP16),
    "offer": (0, 1, 3),
    "gate": (None, "gelu_erf", "input", "output", "soft"),
}
ROUTING = {"real": ["float", "double"], "bytewise": (0, 1)}
MICROSCALED = {"values_t": FLOATS, "codes_t": [*BYTES[:2], "u8"], "block": (16, 32), "bytewise": (0, 1)}

ARGUMENTS = {
    "pack_codes": assembly.PACK_ARGUMENTS,
    "unpack_codes": assembly.UNPACK_ARGUMENTS,
    "dequantize": steps.DEQUANTIZE_ARGUMENTS,
    "gather_columns": steps.GATHER_ARGUMENTS,
    "quantize_weight": quantizer.ARGUMENTS,
    "column_squares": quantizer.SQUARES_ARGUMENTS,
    "round_columns": panels.ARGUMENTS,
    "gradient": gradient.ARGUMENTS,
    "gate": gate.ARGUMENTS,
    "rms_norm": norm.ARGUMENTS,
    "loss_scale": loss_scaler.ARGUMENTS,
    "norm_gradient": norm_gradient.ARGUMENTS,
    "cross_entropy": cross_entropy.ARGUMENTS,
    **dict.fromkeys(("grouped_outer", "outer_general"), grouped_outer.ARGUMENTS),
    **quantize.ARGUMENTS,
    **dict.fromkeys(("grouped_general", "gather_rows"), launching.ARGUMENTS),
    **dict.fromkeys(("combine_rows", "spread_rows"), routing.ARGUMENTS),
    "sort_pairs": routing.SORT_ARGUMENTS,
    "amax": amax.ARGUMENTS,
    "dot": dot.ARGUMENTS,
    "coefficients": coefficients.ARGUMENTS,
    "copy_listed": lists.COPY_ARGUMENTS,
    **dict.fromkeys(("widen_blocks", "quantize_micro"), microscaling.ARGUMENTS),
    "tile_scales": microscaling.TILE_ARGUMENTS,
}

SETTINGS = {
    "pack_codes": WEIGHT,
    "unpack_codes": {"code": KINDS, "group": (0,), "scale_t": ["float"]},
    "dequantize": WEIGHT
    | {"reordered": (0, 1), "out_t": ["double", *FLOATS, BYTES[0]], "vectorized": (0, 1), "bytewise": (0,)},
    "quantize_weight": WEIGHT
    | {"source_t": ["double", *FLOATS], "trials": (0, 16)}
    | dict.fromkeys(("bytewise", "calibrated"), (0, 1)),
    "column_squares": {"source_t": ["double", *FLOATS], "bytewise": (0, 1)},
    "round_columns": {name: WEIGHT[name] for name in ("code", "group", "zero_points")} | {"scale_t": ["float"]},
    "gather_columns": {"unused": (0,)},
    "decode": {
        "code": [*KINDS, "dense"],
        "group": (None, *GROUP_SIZES),
        "scale_type": SCALE_TYPES,
        "zero_points": (False, True),
        "activations": (DType.BF16, DType.FP16),
        "rows": ROW_CLASSES,
        "n": (4096, 6144, 28672),
        "offer": (0, 1, 4, -1),
        "gain": (None, DType.BF16, DType.FP32),
        "epilogue": ("residual", "paired", "gate"),
    },
    "prefill": {
        "code": [*KINDS, "dense", "dense, K first"],
        "group": (None, *GROUP_SIZES),
        "scale_type": SCALE_TYPES,
        "zero_points": (False, True),
        "global_scale": (False, True),
        "products": ("bf16", "fp16", "fp8_e4m3", "promoted"),
        "rows": (32, 100, 256, 4096),
        "activation": ACTIVATIONS,
        "staged": (False, True),
        "epilogue": ("residual", "paired", "gate", "saved", "residual and second", "saved and second"),
    },
    "mma_prefill": {
        "code": [*KINDS, "dense", "dense, K first"],
        "group": (None, *GROUP_SIZES),
        "scale_type": SCALE_TYPES,
        "zero_points": (False, True),
        "global_scale": (False, True),
        "activations": (DType.BF16, DType.FP16),
        "rows": (32, 100, 4096),
        "offer": (0, 3),
        "activation": ACTIVATIONS,
        "staged": (False, True),
        "epilogue": ("residual", "paired", "gate", "saved"),
    },
    "finish": {
        "source_t": ["Absent", "double", "int", *FLOATS, *BYTES],
        "out_t": ["double", "int", *FLOATS, *BYTES],
        **dict.fromkeys(("c_t", "bias_t", "preactivation_t", "residual_t", "alpha_t", "beta_t"), ADDEND),
        **dict.fromkeys(("a_scale_t", "b_scale_t", "out_scale_t", "amax_out_t"), SCALE),
        "real": ["float", "double"],
        "activation": range(5),
        "alpha_power": (-1, 0, 1),
        "one_out_scale": (0, 1),
        "axes": (1, 3),
        "runs": (1, 2),
        "bytewise": (0, 1),
    },
    "finish_complex": {"element_t": ("float2", "double2"), "axes": (2, 4), "bytewise": (0, 1)},
    "amax": {"source_t": ["double", *FLOATS], "bytewise": (0, 1)},
    "dot": {"b_t": SCALE, "takes_alpha": (0, 1), **ROUTING},
    "coefficients": dict.fromkeys(("alpha_t", "beta_t"), ADDEND) | {"parts": (1, 2), **ROUTING},
    "addresses": {"given": (1, 256), "axes": (1, 3)},
    "copy_listed": {"word_t": ("u8", "u32", "uint4"), "to_list": (0, 1)},
    "widen_blocks": MICROSCALED | {"pairs": (0, 1)},
    "quantize_micro": MICROSCALED | {"largest_code": (6,)},
    "tile_scales": {"bytewise": (0,), "has_sign": (0, 1)},
    "gradient": {
        "source_t": ["double", *FLOATS],
        **dict.fromkeys(("saved_t", "out_t", "activated_t", "sums_t"), ("Absent", "float", "__nv_bfloat16")),
        "real": ["float", "double"],
        "activation": range(5),
        "vectorized": (0, 1),
        "derive": (0, 1),
        "bytewise": (0, 1),
    },
    "gate": {
        **dict.fromkeys(("gate_t", "up_t"), ("double", "float", "__nv_bfloat16")),
        **dict.fromkeys(("gate_bias_t", "up_bias_t", "dy_t", "out_t"), ("Absent", "__half")),
        **dict.fromkeys(("gate_grad_t", "up_grad_t"), ("Absent", "float")),
        "real": ["float", "double"],
        "activation": range(5),
        **dict.fromkeys(("paired", "vectorized", "bytewise"), (0, 1)),
    },
    "rms_norm": {
        **dict.fromkeys(("source_t", "gain_t"), ("double", *FLOATS)),
        "quantized": ("no", "plain", "interleaved"),
        **dict.fromkeys(("vectorized", "bytewise", "releases"), (0, 1)),
    },
    "norm_gradient": {
        **dict.fromkeys(("source_t", "gain_t", "dy_t"), FLOATS[::2]),
        **dict.fromkeys(("out_t", "sums_t"), SCALE),
        **dict.fromkeys(("vectorized", "bytewise"), (0, 1)),
        "real": ["float"],
    },
    "cross_entropy": {"logits_t": FLOATS, "real": ["float"], "vectorized": (1,), "bytewise": (0,)}
    | dict.fromkeys(("capped", "gradients"), (0, 1)),
    "grouped_outer": {"fp16": (0, 1), "stores": ("vectors", "sums"), "real": ["float"], "bytewise": (0,)},
    "outer_general": {"a_t": ("Absent", "float"), "b_t": FLOATS[::2], "out_t": ("double", "__half")}
    | {"accumulate": (0, 1), **ROUTING},
    "quantize_tiles": QUANTIZER | {"block_rows": (0, 1, 128), "interleaved": (0, 1), "releases": (0, 1)},
    "quantize_columns": QUANTIZER | {"stash": (0, 1), "panel": (32, 64)},
    "quantize_gate": {"dtype": (DType.BF16, DType.FP16), "activation": ACTIVATIONS, "measures": (False, True)},
    "grouped_decode": GROUPED | {"rows": (8, 64, 4096), "final_offsets": (False, True)},
    "grouped_prefill": GROUPED
    | {"rows": (8, 128, 512, 16384), "products": (None, "fp8", "fast")}
    | dict.fromkeys(("k_first", "final_offsets"), (False, True)),
    "grouped_mma_prefill": GROUPED | {"rows": (64, 512, 16384), "k_first": (False, True)},
    "token_decode": GROUPED | {"rows": (1, 2, 8, 16), "sums_slots": (False, True)},
    "grouped_general": GROUPED_EPILOGUE
    | {"code": [*KINDS, "dense"], "group": (0, 32), "scale_t": FLOATS[:2], "x_t": FLOATS[::2], "weight_t": FLOATS[:2]}
    | dict.fromkeys(("zero_points", "factors", "reordered", "sums_along_rows"), (0, 1)),
    "gather_rows": {name: values[:1] for name, values in GROUPED_EPILOGUE.items()}
    | dict.fromkeys(("reordered", "scaled"), (0, 1)),
    "sort_pairs": {"unused": (0,)},
    "combine_rows": ROUTING
    | {
        "vectorized": (0, 1),
        "together": (4, 8),
        "rows_t": FLOATS[::2],
        "residual_t": ("Absent", "__half"),
        "out_t": FLOATS[1:],
    },
    "spread_rows": ROUTING | {"rows_t": ("Absent", FLOATS[2]), "dy_t": FLOATS[:2], "out_t": ("Absent", "float")},
    "loss_scale": {"update": (0, 1)},
    "attend": {
        "dtype": ("float16", "bfloat16"),
        "width": (16, 80, 128, 256),
        "group": (1, 7, 16),
        "split": (1, 2, 8),
        "extras": (False, True),
    },
    "route": {
        "dtype": ("float16", "bfloat16"),
        "shape": ((8, 64), (60, 2880), (512, 7168)),
        "extras": (False, True),
    },
    "next_token": {"logits_t": FLOATS, "aligned": (0, 1)},
}


def covering(options):
    """Greedily chosen rows in which every two values of different settings meet."""
    generator, rows = random.Random(0), []
    columns = [[(name, value) for value in values] for name, values in options.items()]
    missing = dict.fromkeys(pair for two in itertools.combinations(columns, 2) for pair in itertools.product(*two))
    while missing:
        seed = dict(next(iter(missing)))
        tries = [
            {name: seed.get(name, generator.choice(values)) for name, values in options.items()} for _ in range(20)
        ]
        rows.append(max(tries, key=lambda row: sum(pair in missing for pair in itertools.combinations(row.items(), 2))))
        for pair in itertools.combinations(rows[-1].items(), 2):
            missing.pop(pair, None)
    return rows


def device_of(arch):
    capability = divmod(int(re.search(r"\d+", arch)[0]), 10)
    return Device(0, arch, capability, 132, 0, SHARED_KIB[arch] << 10)


def grouped_variant(
    name,
    arch,
    code,
    group,
    zero_points,
    activations,
    rows,
    offer,
    gate,
    k_first=0,
    sums_slots=0,
    products=None,
    **flags,
):
    """The settings that a route offers on such a GPU."""
    n, k, gate = 1536, 4096, None if k_first or sums_slots else gate
    if sums_slots and code == "dense" and SHARED_KIB[arch] < 100:
        rows = min(rows, 2)  # many do not fit their shared memory, and are sorted instead
    weight = weight_of(code, group, zero_points, n, DType.BF16, False)
    b = View.dense("b", activations, (8, n, k)) if code == "dense" else weight.stack_view("b", 8)
    views = {"a": View.dense("a", activations, (rows, n if k_first else k)), "b": b if k_first else b.T}
    if name == "token_decode":
        views["ids"] = View.dense("ids", DType.INT32, (rows, 1))
    else:
        views["offsets"] = View.dense("offsets", DType.INT32, (8, 1))
    if sums_slots:
        views |= {"shares": View.dense("s", DType.FP32, (1, rows)), "out": View.dense("out", activations, (1, n))}
    if code == "dense" and gate:
        views["up_b"] = b._replace(slot="up_b").T
    takes_fp8 = products and code != "dense" and CODES[code].takes_fp8 and not k_first
    request = Request.parse(None, None, AMPConfig("fp8", products == "fast") if takes_fp8 else None, None)
    clamps = Clamps(7, 1.702, mode=gate) if gate in CLAMP_MODES else None
    request = request._replace(paired_gate_activation="silu" if clamps else gate, clamps=clamps, **flags)
    problem, route = make_problem(views, device_of(arch), request)[0], ROUTES[name.replace("_", " ")]
    offers = list(route.offers(problem))
    return route.build(problem, offers[offer % len(offers)], 0).launches[-1].kernel


def decode_variant(
    arch, code, group, scale_type, zero_points, activations, rows, n, offer, gain=None, epilogue="residual"
):
    """The decode kernel's settings depend on each other, so they are those that its route offers on such a GPU."""
    device, weight_format = device_of(arch), weight_of(code, group, zero_points, n, scale_type, False)
    with_norm = list(tilings(rows, weight_format, device, normed=True)) if gain else []
    offers = with_norm or list(tilings(rows, weight_format, device, normed=False))
    tiling, gain = offers[offer % len(offers)], gain if with_norm else None
    return decode.specialization(weight_format, activations, tiling, gain, epilogue_of(epilogue, activations))


def weight_of(code, group, zero_points, n, scale_type, global_scale):
    if code.startswith("dense"):
        return DenseFormat(n, 4096, k_first=code != "dense")
    return Format.of(
        QuantPolicy(code, group, zero_points and "int" in code), n, 4096, scale_type, global_scale, False, ScaleLimits()
    )


def epilogue_of(name, result):
    if name == "paired":
        return Epilogue(result, bias_t=result, up_bias_t=result, gated=True)
    side, _, second = name.partition(" and ")
    return Epilogue(result, result, result if second else None, DType.FP32, side=side)


def mma_variant(
    arch, code, group, scale_type, zero_points, global_scale, activations, rows, offer, activation, staged, epilogue
):
    device, weight_format = device_of(arch), weight_of(code, group, zero_points, 6144, scale_type, global_scale)
    offers = ranking(rows, weight_format, device, may_split=True)
    tile, epilogue = offers[offer % len(offers)].tile, epilogue_of(epilogue, activations)
    return mma.specialization(weight_format, activations, tile, device, epilogue, activation, staged)


def prefill_variant(code, group, scale_type, zero_points, global_scale, products, rows, activation, staged, epilogue):
    takes_fp8, second = code in CODES and CODES[code].takes_fp8, epilogue.endswith("second")
    promote = products == "promoted" and takes_fp8
    activations = dtype("fp8_e4m3" if promote else products if takes_fp8 or "16" in products else "bf16")
    weight_format = weight_of(code, group, zero_points, 6144, scale_type, global_scale)
    arithmetic = Arithmetic(weight_format, activations, promote, 1 + second)
    tiling = schedules(arithmetic, rows, Device(0, "H100", (9, 0), 132))[0].tiling
    epilogue = epilogue_of(epilogue, DType.FP16 if products == "fp16" else DType.BF16)
    return prefill.specialization(arithmetic, tiling, epilogue, activation, staged or second)


def generating_variant(name, arch, dtype=None, extras=False, **settings):
    """The launches of these kernels are written for torch's tensors."""
    torch = pytest.importorskip("torch")
    from pycublaslt.torch.decoding import attention, router

    if name == "next_token":
        return Specialization.of(name, pytest.importorskip("pycublaslt.transformers.sampling").ARGUMENTS, **settings)
    device, dtype, extra_dtype = device_of(arch), getattr(torch, dtype), torch.float32 if extras else None
    clusters = device.architecture.has_clusters
    if name == "route":
        formula = router.Router(6, extras, router.Groups(4, 2, 2) if extras else router.Groups())
        return formula.kernel(settings["shape"], (dtype, extra_dtype, extra_dtype), extras, clusters)
    sizes = attention.Sizes(2, settings["group"], settings["width"])
    rotation = attention.Rotation(settings["width"] // 2 * extras, per_pair=extras)
    variant = attention.Variant(
        sizes, rotation, dtype, dtype if extras else torch.bool, dtype, extra_dtype, *4 * [extras]
    )
    return variant.kernel(sizes.warps_on(device), settings["split"], clusters)


def arguments_of(name, settings):
    if name == "addresses":
        return lists.address_arguments(settings["given"], settings["axes"])
    by_axes = {"finish": finish, "finish_complex": finish_complex}
    return by_axes[name].arguments(settings["axes"]) if name in by_axes else ARGUMENTS[name]


def variants(name, architectures):
    if name == "prefill":
        return [("sm_90a", prefill_variant(**row)) for row in covering(SETTINGS[name])]
    if "mma" in name:
        architectures = [arch for arch in architectures if arch != "sm_90a"]
    rows = covering({"arch": ["sm_90a"] if name == "grouped_prefill" else architectures, **SETTINGS[name]})
    if name == "quantize_gate":
        return [(row.pop("arch"), quantize_gate.specialization(**row)) for row in rows]
    if name in ("grouped_decode", "grouped_prefill", "grouped_mma_prefill", "token_decode"):
        return [(row["arch"], grouped_variant(name, **row)) for row in rows]
    if name in ("attend", "route", "next_token"):
        return [(row["arch"], generating_variant(name, **row)) for row in rows]
    if name == "mma_prefill":
        return [(row["arch"], mma_variant(**row)) for row in rows]
    if name == "decode":
        return [(row["arch"], decode_variant(**row)) for row in rows]
    for row in rows if name == "quantize_tiles" else ():  # as steps/quantize.py derives it
        row["runs"] = (4 if row["source_t"] == "float" else 8) if row["vectorized"] else 2
    for row in rows if name == "grouped_outer" else ():  # as steps/grouped_outer.py derives them
        vectors = row.pop("stores") == "vectors"
        row |= {"vector_stores": vectors, "accumulate": not vectors, "out_t": FLOATS[2 * vectors]}
        row |= {"has_wgmma": row["arch"] == "sm_90a", "stages": min(8, SHARED_KIB[row["arch"]] // 24)}
    for row in rows if name == "rms_norm" else ():  # as steps/norm.py derives them
        quantized, is_wide = row.pop("quantized"), row["source_t"] == "double"
        quantized = "no" if is_wide else quantized
        row["real"], row["out_t"] = "double" if is_wide else "float", row["source_t"] if quantized == "no" else BYTES[0]
        row["largest_code"], row["interleaved"] = 0 if quantized == "no" else 448, int(quantized == "interleaved")
    for row in (row for row in rows if "code" in row):
        row |= code_settings(CODES.get(row.pop("code"), Code("codes_dense", 16, 0)))
    return [(row.pop("arch"), Specialization.of(name, arguments_of(name, row), **row)) for row in rows]
