"""Random quantized weights, and their values by the published formula in float64."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.runtime.devices import get_device
from tests.support.oracle import NAMES, TYPES, Expected, poisoned

INT4, FP8 = lt.PerGroupInt4(128), lt.PerChannelFp8()
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = np.array(
    [(-1) ** s * (m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for s in (0, 1) for e in range(16) for m in range(8)]
)
NF4 = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
BNB_FP4 = np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]).ravel()
TABLES = {"nf4": np.float32(NF4), "bnb_fp4": np.float32(BNB_FP4)}
TYPICAL_CODE = {"int4": 5, "int8": 80, "fp8_e4m3": 100, "fp4_e2m1": 3, "nf4": 0.5, "bnb_fp4": 0.5}
CODE_NAMES = tuple(TYPICAL_CODE)


def values_of(policy, codes, scales, zero_points=None, column_order=None, global_scale=None):
    group = np.arange(codes.shape[1]) // (policy.group_size or codes.shape[1])
    if policy.code.startswith("int"):
        zero = zero_points[:, group] if policy.zero_points else {"int4": 8, "int8": 128}[policy.code]
        unscaled = codes.astype(np.float64) - zero
    else:
        unscaled = {"fp4_e2m1": E2M1, "fp8_e4m3": E4M3, **TABLES}[policy.code][codes]
    values = np.empty(codes.shape)
    values[:, slice(None) if column_order is None else column_order] = unscaled * scales.astype(np.float64)[:, group]
    return values * (global_scale or 1)


def random_codes(policy, n, k, scale_type="bf16", scale=1.0, reordered=False, global_scale=None, seed=0):
    """`from_codes`' arguments: every code and zero point occurs, and scales have both signs."""
    generator, count = np.random.default_rng([seed, n, k]), 256 if "8" in policy.code else 16
    codes = generator.integers(count, size=(n, k), dtype=np.uint8)
    if policy.code == "fp8_e4m3":
        codes[codes & 0x7F == 0x7F] = 0
    shape = (n, -(-k // (policy.group_size or k)))
    sizes = generator.uniform(0.5, 2, shape) * generator.choice([-1, 1], shape)
    typical = 1 if scale_type == "fp8_e4m3" else scale / TYPICAL_CODE[policy.code] / 8
    return {
        "codes": codes,
        "scales": (sizes * typical).astype(TYPES[scale_type]),
        "zero_points": generator.integers(count, size=shape, dtype=np.uint8) if policy.zero_points else None,
        "column_order": generator.permutation(k).astype(np.int32) if reordered else None,
        "global_scale": global_scale,
    }


def random_weight(backend, policy, n, k, **options):
    parts = random_codes(policy, n, k, **options)
    return lt.QuantizedWeight.from_codes(policy, **backend.put_all(parts)), values_of(policy, **parts)


def rounding_of(policy, dtype, rounds, on_tensor_cores):
    """How a kernel forms its terms, by the oracle's name for it. `rounds` says that it rounds scaled codes."""
    roundings = bool(rounds) + (on_tensor_cores and policy.code in TABLES)
    return (
        (None, f"weight to {dtype}", f"table and weight to {dtype}")[roundings] if dtype in ("bf16", "fp16") else None
    )


def expected_on(route, x, values, formed=None, policy=None, **keywords):
    """The routes for many rows may round the weight, and our kernels round a table."""
    narrow = {np.dtype(TYPES[name]): name for name in ("bf16", "fp16")}.get(x.dtype)
    route = "prefill" if route == "mma prefill" else route
    if route in ("cublaslt", "prefill") and narrow and keywords.get("precision") is None:
        formed = f"weight to {narrow}"
    if route in ("decode", "prefill") and policy and policy.code in TABLES:
        formed = rounding_of(policy, narrow, route == "prefill" and policy.group_size, True) or formed
    return Expected(x, values, formed=formed, **keywords)


def check(backend, weight, values, x, choices=lambda found: found[:1], formed=None, **keywords):
    """Runs the candidates that `choices` picks, and returns their routes."""
    arrays = backend.put_all({"a": x, "b": weight.T, **keywords})
    routes = []
    for choice in choices(lt.plan_matmul(**arrays).candidates()):
        expected = expected_on(choice["route"], x, values.T, formed, weight.policy, **keywords)
        out = backend.put(poisoned(expected.value.shape, NAMES[expected.dtype]))
        expected.check(backend.get(lt.matmul(**arrays, out=out, tune=choice)))
        backend.assert_guards_intact(out)
        routes.append("portable" if choice["settings"].get("portable") else choice["route"])
    return routes


def one_of_each(found):
    kinds = {(choice["route"], choice["settings"].get("portable")): choice for choice in reversed(found)}
    return list(kinds.values())


def tiled(warpgroups, tile_m, split, teams=1):
    """Picks the wgmma prefill kernel with this tiling, or skips the test on a GPU without it."""

    def choices(found):
        if not get_device(0).architecture.has_wgmma:
            pytest.skip("needs a GPU that has wgmma")
        choice = next(each for each in found if each["route"] == "prefill" and "wide" not in each)
        return [choice | {"settings": {"warpgroups": warpgroups, "tile_m": tile_m, "split": split, "teams": teams}}]

    return choices
