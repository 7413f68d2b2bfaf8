"""The torch module and its operators, against torch's own layer in float64."""

import copy
import io

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import ACTIVATIONS, Expected

torch = pytest.importorskip("torch")

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.tensors import ACTIVATE, assert_close, normal, on_host, values_of  # noqa: E402

INT4 = lt.PerGroupInt4(32, symmetric=False)
dense_and_quantized = pytest.mark.parametrize("policy", [lt.NoWeightQuant(), INT4], ids=["dense", "int4"])


@pytest.fixture
def device(backend):
    return backend.device


def make(device, policy, dtype=torch.bfloat16, seed=0, **options):
    weight = lt.quantize(normal(48, 96, device=device, dtype=dtype, seed=seed) / 8, policy)
    return ltt.Linear.from_weight(weight, normal(48, device=device, dtype=dtype, seed=seed), **options)


def check_output(module, x, y):
    formed = "weight to bf16" if module.is_quantized else None
    Expected(
        on_host(x), on_host(values_of(module)).T, bias=on_host(module.bias), activation=module.activation, formed=formed
    ).check(on_host(y))


def check_gradients(module, call, x, limit):
    x, dy = x.requires_grad_(), normal(*x.shape[:-1], 48, device=x.device, dtype=x.dtype, seed=5)
    wide = [each.detach().double().requires_grad_() for each in (x, values_of(module), module.bias)]
    expected = ACTIVATE[module.activation](torch.nn.functional.linear(*wide))
    y, leaves = call(x), [x, module.weight, module.bias]
    assert_close(y, expected, limit)
    if module.is_quantized:
        del leaves[1], wide[1]
    for leaf, found, exact in zip(
        leaves, torch.autograd.grad(y, leaves, dy.to(y.dtype)), torch.autograd.grad(expected, wide, dy.double())
    ):
        assert found.dtype == leaf.dtype
        assert_close(found, exact, limit)


def test_it_starts_as_torchs_own_layer_does(device):
    modules = []
    for kind in (torch.nn.Linear, ltt.Linear):
        torch.manual_seed(3)
        modules.append(kind(20, 12, device=device, dtype=torch.float64))
    theirs, ours = modules
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs) and ltt.Linear(3, 4, False).bias is None
    for shape in ((20,), (0, 20), (2, 3, 1, 20)):
        x = normal(*shape, device=device, dtype=torch.float64).requires_grad_()
        torch.testing.assert_close(ours(x), theirs(x), rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(
            *(torch.autograd.grad(m(x).sum(), [x, m.weight, m.bias]) for m in modules), rtol=1e-12, atol=1e-12
        )


@dense_and_quantized
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_results_and_gradients(device, policy, activation):
    module, x = make(device, policy, activation=activation), normal(2, 5, 96, device=device)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            check_output(module, x, y := module(x))
        assert y.requires_grad == (mode is torch.enable_grad)
    module = make(device, policy, torch.float32, activation=activation)
    check_gradients(module, module, x.float(), 1e-5)


@dense_and_quantized
@pytest.mark.parametrize(("activation", "keep"), [(None, True), ("gelu", True), ("gelu", False)])
def test_opcheck(device, policy, activation, keep):
    module, x = make(device, policy, activation=activation), normal(2, 5, 96, device=device).requires_grad_()
    weight, options, _ = module._operand()
    for bias in (module.bias, None):
        torch.library.opcheck(torch.ops.pycublaslt.linear, (x, weight, bias, options, keep, None))
    y, z = (each.detach() for each in torch.ops.pycublaslt.linear(x, weight, module.bias, options, keep, None))
    arguments = y, x.detach(), weight.detach(), module.bias.detach(), z if keep else None, options
    torch.library.opcheck(torch.ops.pycublaslt.linear_backward, (*arguments, [True, not module.is_quantized, True]))


def test_the_pre_activation_is_formed_again_where_it_was_not_kept(device):
    module = make(device, lt.NoWeightQuant(), torch.float32, activation="silu")
    arguments = module.weight, module.bias, module.spec.text, False, None
    check_gradients(
        module, lambda x: torch.ops.pycublaslt.linear(x, *arguments)[0], normal(7, 96, device=device).float(), 1e-5
    )


@dense_and_quantized
def test_compiled_whole_with_changing_rows(device, policy):
    torch.compiler.reset()
    module = make(device, policy, activation="gelu")
    compiled = torch.compile(module, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (5, 9):
        check_gradients(module, compiled, normal(rows, 96, device=device), 0.02)
    with torch.no_grad():
        check_output(module, x := normal(3, 96, device=device), compiled(x))


@dense_and_quantized
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(device, policy, compiled):
    torch.compiler.reset()
    module = make(device, policy, torch.float32, activation="silu")
    call = torch.autocast(device, torch.bfloat16)(
        torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module.forward
    )
    x = normal(6, 96, device=device).float()
    assert call(x).dtype == torch.bfloat16
    with torch.no_grad():
        assert call(x).dtype == torch.bfloat16
    check_gradients(module, call, x, 0.02)


@pytest.mark.gpu
@dense_and_quantized
def test_a_cuda_graph_sees_new_inputs_and_a_loaded_state(policy):
    module, other = (make("cuda", policy, seed=seed, activation="relu") for seed in (0, 1))
    x, graph = normal(4, 96, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        before = torch.cuda.memory_allocated()
        for _ in range(50):
            y = module(x)
        assert torch.cuda.memory_allocated() - before <= 512  # torch may reuse the results that were dropped
    x.copy_(normal(4, 96, device="cuda", seed=9))
    module.load_state_dict(other.state_dict())
    graph.replay()
    check_output(other, x, y)


@pytest.mark.gpu
@dense_and_quantized
def test_torchs_own_graphs_of_both_passes(policy):
    torch.compiler.reset()
    module = make("cuda", policy, activation="gelu")
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # it warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        check_gradients(module, compiled, normal(8, 96, device="cuda", seed=seed), 0.02)


@pytest.mark.gpu
def test_a_weight_that_was_written_a_moment_earlier(gpu):
    """Our kernels read a weight before the kernel ahead of them has finished."""
    sources, x = [make("cuda", INT4, seed=seed) for seed in range(3)], normal(1, 96, device="cuda")
    module, copied, states = (
        make("cuda", INT4),
        copy.deepcopy(sources[0].weight),
        [each.state_dict() for each in sources],
    )
    with torch.no_grad():
        for source, state in zip(sources * 3, states * 3):
            gpu.stall(gpu.cupy.cuda.Stream.null, 2)
            torch.add(source.weight._packed, 0, out=copied._packed)
            by_copy = torch.func.functional_call(source, {"weight": copied}, x)
            module.load_state_dict(state)
            for y in (by_copy, module(x), copy.deepcopy(source).cpu().cuda()(x)):
                check_output(source, x, y)


def test_moving_casting_copying_and_pickling(device):
    module = make("cpu", INT4, activation="relu")
    values, stream = values_of(module), io.BytesIO()
    module.to(device, torch.float16)
    assert (module.bias.dtype, module.weight.dtype, module.weight.device.type) == (torch.float16, torch.float16, device)
    torch.save(module.type(torch.bfloat16), stream)
    stream.seek(0)
    for twin in (
        module,
        copy.deepcopy(module),
        torch.load(stream, "cpu", weights_only=False),
        copy.deepcopy(module).cpu(),
    ):
        assert torch.equal(values_of(twin).cpu(), values)
        check_output(twin, x := normal(3, 96, device=twin.weight.device), twin(x))
    with pytest.raises(lt.ArgumentError, match="meta"):
        module.to("meta")
    assert module.weight.device.type == device


def test_state_dicts_hold_plain_codes(device):
    source = make(device, INT4, seed=1)
    state, given = source.state_dict(), lt.quantize(normal(48, 96, device=device), INT4)
    assert list(state) == ["format", "codes", "scales", "zero_points", "weight", "bias"] and state["codes"].shape == (
        48,
        48,
    )
    torch.save(state, stream := io.BytesIO())
    stream.seek(0)
    state, before = torch.load(stream, weights_only=True), given.dequantize()
    for target in (
        ltt.Linear.from_weight(given, torch.zeros_like(source.bias)),
        make(device, lt.PerChannelFp8()),
        ltt.Linear(96, 48, device=device).bfloat16(),
    ):
        torch.nn.Sequential(target).load_state_dict({f"0.{name}": tensor for name, tensor in state.items()})
        check_output(source, x := normal(3, 96, device=device), target(x))
        assert [name for name, _ in target.named_parameters()] == ["weight", "bias"]
    assert torch.equal(given.dequantize(), before)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda state: state.pop("scales"), "scales is missing"),
        (lambda state: state.update(codes=state["codes"][1:]), "codes is"),
        (lambda state: state["format"][:1].fill_(2), "upgrade"),
        (
            lambda state: state.update(ltt.Linear.from_weight(lt.quantize(torch.ones(8, 96), INT4)).state_dict()),
            "shape",
        ),
        (lambda state: (state.clear(), state.update(weight=torch.ones(48, 96))), "is dense"),
    ],
)
def test_a_state_that_does_not_fit_changes_no_weight(change, pattern):
    module, state = make("cpu", INT4), make("cpu", INT4, seed=1).state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=pattern):
        module.load_state_dict(state, strict=False)
    assert torch.equal(values_of(module), values_of(make("cpu", INT4)))


def test_a_weight_can_be_replaced_by_either_kind(device):
    module, x = make(device, INT4), normal(3, 96, device=device)
    for policy in (lt.NoWeightQuant(), lt.PerChannelInt8(), INT4):
        source = make(device, policy, seed=2)
        module.weight, module.bias = source.weight, source.bias
        check_output(source, x, module(x))


def test_building_tunes_ahead(device, cache_dir):
    module = make(device, lt.NoWeightQuant(), tune="cached")
    with pytest.raises(lt.CacheMissError):
        module(x := normal(3, 96, device=device))
    make(device, lt.NoWeightQuant()).build(rows=[3], tune="measure")
    check_output(module, x, module(x))


def test_tracers_and_transforms_see_the_operator():
    module, x = make("cpu", INT4, torch.float32).requires_grad_(False), normal(2, 3, 96).float()
    with torch.no_grad():
        traced = [torch.jit.trace(module, x), torch.export.export(module, (x,)).module(), torch.vmap(module)]
        for call in traced:
            check_output(module, x + 1, call(x + 1))
    assert ltt.Linear(96, 48, device="meta")(x.to("meta")).shape == (2, 3, 48)


def test_what_it_cannot_differentiate_raises():
    module, x = make("cpu", lt.NoWeightQuant(), torch.float32), normal(3, 96).float()
    with pytest.raises(lt.UnsupportedError, match="forward-mode"):
        torch.func.jvp(module, (x,), (x,))
    (gradient,) = torch.autograd.grad(module(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="linear_backward"):
        gradient.sum().backward()
    y = module(x)
    with torch.no_grad():
        module.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ltt.Linear(4, 4, activation="tanh"),
        lambda: ltt.Linear.from_weight(np.ones((4, 4))),
        lambda: ltt.Linear.from_weight(torch.ones(4)),
        lambda: ltt.Linear.from_weight(torch.ones(4, 4), torch.ones(3)),
        lambda: ltt.Linear(4, 4)(torch.ones(2, 5)),
        lambda: ltt.Linear(4, 4)(torch.ones(2, 4).half()),
        lambda: torch.ops.pycublaslt.linear(torch.ones(4), torch.ones(4, 4), None, "{}", False, None),
        lambda: torch.ops.pycublaslt.linear(
            torch.ones(96), torch.ones(4, 4), None, make("cpu", INT4)._operand()[1], False, None
        ),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(lt.Error):
        call()
