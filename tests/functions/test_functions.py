"""Casts, quantizers and loss scaling."""

import json

import numpy as np
import pytest

import pycublaslt as lt
from tests.calls.test_operands import VIEWS
from tests.support.oracle import TYPES, random, scaled

E4, E5 = "fp8_e4m3", "fp8_e5m2"
LARGEST = {E4: 448, E5: 57344, "int8": 127}


def same(actual, expected):
    return actual.dtype == expected.dtype and np.array_equal(actual.astype("f8"), expected.astype("f8"), equal_nan=True)


@pytest.mark.parametrize("target", ["fp32", "fp16", E4, E5, "int8"])
def test_every_bf16_value_rounds_to_nearest(backend, target):
    x = np.arange(1 << 16, dtype=np.uint16).view(TYPES["bf16"])
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        if target == "int8":
            wide = np.where(np.isnan(wide), 0, np.clip(np.round(wide), -128, 127))
        elif target in LARGEST:
            wide = np.clip(wide, -LARGEST[target], LARGEST[target])
        assert same(backend.get(lt.cast(backend.put(x), target)), wide.astype(TYPES[target]))


@pytest.mark.parametrize("source", [E4, E5, "int8"])
def test_every_byte_widens_exactly(backend, source):
    x = np.arange(256, dtype=np.uint8).view(TYPES[source])
    assert same(backend.get(lt.cast(backend.put(x), "fp32")), x.astype(np.float32))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 7), (2, 3, 40)])
def test_a_cast_divides_by_its_scale(backend, shape):
    x = random(shape)
    for scale in (3.0, np.float32([3]), random((*shape[:-1], 1)[: len(shape)], mean=4), random(shape, seed=1, mean=4)):
        expected = np.asarray(x / np.float32(scale).reshape(np.shape(scale) if np.size(scale) != 1 else ()))
        assert same(backend.get(lt.cast(backend.put(x), "fp16", backend.put(scale))), expected.astype(np.float16))


@pytest.mark.parametrize("view", VIEWS)
def test_strided_views_cast_and_quantize_as_their_copies_do(backend, view):
    x = VIEWS[view](random((70, 200), "bf16"))
    strided, dense = backend.put(x, misalign=2), backend.put(np.ascontiguousarray(x))
    for work in (lambda v: [lt.cast(v, E4)], lt.quantize_rows, lt.quantize_blocks):
        assert all(same(backend.get(one), backend.get(other)) for one, other in zip(work(strided), work(dense)))
    if "for all" not in view:
        out = backend.put(VIEWS[view](random((70, 200))))
        assert lt.cast(dense, "fp32", out=out) is out
        assert same(backend.get(out), x.astype(np.float32))
        backend.assert_guards_intact(out)


def check_quantized(backend, x, dtype, block):
    placed = backend.put(x)
    result = lt.quantize_blocks(placed, dtype, block=block) if block else lt.quantize_rows(placed, dtype)
    codes, scales = map(backend.get, result)
    assert (codes.dtype, codes.shape, scales.dtype) == (TYPES[dtype], x.shape, np.float32)
    wide, (height, width) = np.atleast_2d(x).astype(np.float64), block or (1, x.shape[-1])
    largest = np.maximum.reduceat(abs(wide), range(0, wide.shape[-1], width), axis=-1)
    largest = np.maximum.reduceat(largest, range(0, wide.shape[-2], height), axis=-2)
    np.testing.assert_allclose(np.atleast_2d(scales), np.maximum(largest / LARGEST[dtype], 2.0**-126), rtol=2**-23)
    step = scaled(np.ones_like(wide), np.atleast_2d(scales).astype(np.float64))
    relative, least = {E4: (2**-4, 2**-10), E5: (2**-3, 2**-17), "int8": (0, 0.5)}[dtype]
    assert (
        abs(codes.astype(np.float64) * step - wide) <= np.maximum(relative * abs(wide), least * step) * 1.0001
    ).all()


@pytest.mark.parametrize("block", [None, (1, 128), (128, 128)])
@pytest.mark.parametrize(
    "shape", [(1, 1), (130, 300), (5, 4096), (3, 20_001), (40, 40_000), (24, 8208), (2, 3, 129, 16)]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_quantizers(backend, shape, block, order):
    x = (random(shape) * np.exp(3 * random((*shape[:-1], 1)))).astype(TYPES["bf16"])
    x[..., -1, :] = 0
    check_quantized(backend, x.copy(order), E4, block)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4168, 2096), (1080, 8192), (30_008, 304), (72, 13_008), (16, 20_000), (40, 2064)])
def test_the_transposing_quantizer_with_every_panel_and_odd_clusters(gpu, shape):
    x = random(shape, "bf16")
    x[np.arange(len(x)), np.arange(len(x)) * 997 % shape[1]] = 9  # each block of a cluster has some row's largest
    check_quantized(gpu, x.copy("F"), E4, None)


@pytest.mark.parametrize(("source", "dtype"), [("fp32", E5), ("fp16", "int8")])
def test_the_quantizers_other_types(backend, source, dtype):
    check_quantized(backend, random((33, 200), source), dtype, None)
    check_quantized(backend, random((200,), source), dtype, (1, 128))
    assert [array.shape for array in lt.quantize_rows(backend.put(random((0, 8), source)), dtype)] == [(0, 8), (0, 1)]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_value_that_is_not_finite_spoils_only_its_own_scale(backend, order):
    x = random((8, 64), "bf16")
    x[2, 5], x[4, 0] = np.nan, np.inf
    _, scales = lt.quantize_rows(backend.put(x.copy(order)))
    assert np.flatnonzero(~np.isfinite(backend.get(scales))).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: lt.cast(x, "fp4"), "^dtype"),
        (lambda x: lt.cast(None, "fp16"), "^x: got None"),
        (lambda x: lt.cast(x, "fp16", 0), "^scale"),
        (lambda x: lt.cast(x, "fp16", x[:, :3]), "does not broadcast"),
        (lambda x: lt.cast(x, "fp16", out=x), "^out is fp32"),
        (lambda x: lt.cast(x, "fp32", out=x[::-1]), "overlaps"),
        (lambda x: lt.quantize_rows(x, "fp16"), "^dtype"),
        (lambda x: lt.quantize_rows(lt.cast(x, E4)), "^x is fp8_e4m3"),
        (lambda x: lt.quantize_blocks(x, block=(64, 64)), "^block"),
        (lambda x: lt.quantize_blocks(x[0], block=(128, 128)), "2 axes"),
    ],
)
def test_refusals(backend, attempt, message):
    x = backend.put(random((4, 8)))
    with pytest.raises(lt.Error, match=message):
        attempt(x)
    backend.assert_unchanged(x)


def test_the_loss_scaler_unscales_every_array_once(backend):
    scaler = lt.LossScaler(8, device=backend.device)
    arrays = [random((5, 7)), random((9,), "fp16"), random((4, 6), "bf16")[:, ::2]]
    weight, bias, other = map(backend.put, arrays)
    assert same(backend.get(scaler.scaled(bias)), arrays[1] * np.float16(8))
    assert (
        backend.get(scaler.unscale([lt.Grads(up=lt.Grads(None, weight, bias)), {"other": other, "again": bias}])) == 0
    )
    for placed, array in zip((weight, bias, other), arrays):
        assert same(backend.get(placed), (array.astype(np.float64) / 8).astype(array.dtype))
        backend.assert_guards_intact(placed)


def test_the_loss_scaler_skips_backs_off_grows_and_resumes(backend):
    scaler = lt.LossScaler(4, growth_interval=2, device=backend.device)
    history, applied = [], []
    for step, value in enumerate([1, np.inf, 1, 1, 1, np.nan, -np.inf, np.inf, 1, 1]):
        grad = np.ones(5000, np.float16)
        grad[4321] = value
        scaler.step([backend.put(grad), backend.put(np.ones(3))], lambda step=step: applied.append(step))
        history.append(float(backend.get(scaler.scale)))
        if step == 2:
            state, scaler = json.dumps(scaler.state_dict()), lt.LossScaler(device=backend.device)
            scaler.load_state_dict(json.loads(state))
    assert history == [4, 2, 2, 4, 4, 2, 1, 1, 1, 2]
    assert applied == [0, 2, 3, 4, 8, 9]


def test_the_loss_scaler_refuses_bad_input_and_keeps_its_state(backend):
    scaler, grad = lt.LossScaler(4, device=backend.device), backend.put(random((8,)))
    state = scaler.state_dict()
    for attempt in (
        lambda: lt.LossScaler(0),
        lambda: lt.LossScaler(backoff_factor=2),
        lambda: lt.LossScaler(growth_interval=0),
        lambda: scaler.unscale([]),
        lambda: scaler.unscale([grad, grad[2:]]),
        lambda: scaler.unscale([grad, backend.put(np.ones(3, np.int32))]),
        lambda: scaler.update(True),
        lambda: scaler.update(grad),
        lambda: scaler.load_state_dict({"scale": 2}),
        lambda: scaler.load_state_dict(state | {"scale": 2, "clean_steps": -1}),
    ):
        with pytest.raises(lt.Error):
            attempt()
    assert scaler.state_dict() == state
    backend.assert_unchanged(grad)


@pytest.mark.gpu
def test_the_loss_scaler_works_inside_a_graph(gpu):
    scaler, grad = lt.LossScaler(16), gpu.put(np.float32([1, np.inf]))
    graph, _ = gpu.capture(lambda: scaler.update(scaler.unscale(grad)))
    for expected in (8, 4):
        graph.launch()
        assert gpu.get(scaler.scale) == expected
