"""The shortcuts of a repeated call on tensors notice whatever has changed; and warming a model."""

import pytest

import pycublaslt as lt

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402


def exact(module, x):
    weight = module.weight.dequantize() if module.is_quantized else module.weight
    return nn.functional.linear(x.double(), weight.double(), module.bias.double())


def close(result, expected):
    return result.shape == expected.shape and torch.allclose(result.double(), expected, rtol=2**-6, atol=2**-6)


def warm_module(device, policy=None):
    torch.manual_seed(0)
    module = ltt.convert(nn.Linear(128, 128, device=device, dtype=torch.bfloat16), policy)
    x = torch.randn(4, 6, 128, device=device, dtype=torch.bfloat16)
    return module, x


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("policy", [None, lt.PerGroupInt4()], ids=str)
@pytest.mark.parametrize("records", [False, True])
def test_a_module_follows_every_change_of_its_input(backend, policy, records):
    module, x = warm_module(backend.device, policy)
    alike = [x, x + 1, x.view(24, 128), x.view(6, 4, 128), x.transpose(0, 1), x.mT.contiguous().mT]
    with torch.set_grad_enabled(records):
        for each in [*alike, shifted(x), x._neg_view(), x[:1, :1].expand(4, 6, 128)] * 2:
            module(x), module(x)
            assert close(y := module(each), exact(module, each)) and y.requires_grad == records
        with pytest.raises(lt.ArgumentError, match="takes 128 features"):
            module(x.view(48, 64))
        freed = x.clone()
        freed.untyped_storage().resize_(0)
        with pytest.raises(lt.ArgumentTypeError, match="no memory"):
            module(freed)


def test_equal_modules_whose_scales_differ_in_range_do_not_share_a_call(backend):
    (module, x), (other, _) = (warm_module(backend.device, lt.PerGroupInt4()) for _ in range(2))
    other.weight = lt.quantize(module.weight.dequantize().bfloat16() * 2**20, lt.PerGroupInt4())
    other.spec = module.spec
    with torch.no_grad():
        for each, size in ((module, 1), (other, 2**20)) * 3:
            assert close(each(x) / size, exact(each, x) / size)


def test_repeated_training_steps_give_the_gradients_that_are_asked_for(backend):
    module, x = warm_module(backend.device)
    twin = nn.Linear(128, 128, device=backend.device, dtype=torch.float64)
    twin.load_state_dict(module.state_dict())
    for step in range(72):
        needs, dy = [bool(step % 8 >> bit & 1) for bit in range(3)], torch.randn_like(x) / 4
        if step % 3 == 0:
            dy = dy[:1].expand_as(x)
        if any(needs):
            found = []
            for layer, source in ((module, x.detach()), (twin, x.double())):
                leaves = [
                    t
                    for t, need in zip((source, layer.weight, layer.bias), needs)
                    if t.requires_grad_(need).requires_grad
                ]
                found.append(torch.autograd.grad(layer(source), leaves, dy.to(source.dtype)))
            assert all(map(close, *found))


def test_an_eager_step_bypasses_the_operator_until_a_mode_watches(backend):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    (module, x), seen = warm_module(backend.device), []
    for _ in range(2):
        (y := module(x)).backward(x, retain_graph=True)
    assert y.grad_fn.name() == "_EagerBackward"
    with Names():
        y.backward(x)
        module(x)
    assert [name for name in seen if "pycublaslt" in name] == [
        "pycublaslt.linear_backward.default",
        "pycublaslt.linear.default",
    ]


def test_a_second_derivative_raises(backend):
    module, x = warm_module(backend.device)
    y, dy = module(x.requires_grad_()), torch.randn_like(x)
    (first,) = torch.autograd.grad(y, x, dy, create_graph=True)
    assert close(first, dy.double() @ module.weight.double())
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()


def test_a_warm_plan_keeps_every_check(backend):
    a, b, out = (torch.randn(16, 16, device=backend.device) for _ in range(3))
    plan, learning = lt.plan_matmul(a, b), b.clone().requires_grad_()
    for each in [b, b.T, shifted(b), b._neg_view()] * 3:
        version = out._version
        assert plan.execute(a, each, out=out) is out and close(out, a.double() @ each.double())
        assert out._version > version
    with torch.no_grad():
        for _ in range(2):
            plan.execute(a, learning, out=out)
    plan.execute(a, b, out=out)
    before = out.clone()
    for wrong, message in (
        ({"b": learning}, "requires a gradient"),
        ({"a": out}, "out overlaps a"),
        ({"b": b.half()}, "b is fp16"),
        ({"b": b.view(8, 32)}, "b has shape"),
        ({"out": None, "c": out}, "made without it"),
        ({"alpha": float("nan")}, "alpha"),
    ):
        with pytest.raises(lt.Error, match=message):
            plan.execute(**{"a": a, "b": b, "out": out} | wrong)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(lt.UnsupportedError, match="forward-mode"):
        plan.execute(torch.autograd.forward_ad.make_dual(a, a), b, out=out)
    assert torch.equal(out, before)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_warmed_model_plans_and_compiles_nothing(backend, cache_dir, caplog, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128, bias=False)).to(backend.device, dtype)
    with torch.autocast(backend.device, torch.bfloat16, enabled=autocast):
        assert ltt.warm_up(ltt.convert(model, lt.PerGroupInt4()), max_rows=70) is model
        caplog.set_level("DEBUG", "pycublaslt")
        for shape in ((1,), (1, 1), (5,), (2, 9), (70,)):
            model(torch.ones(*shape, 128, device=backend.device, dtype=dtype))
    assert not caplog.messages


def test_a_warm_up_passes_its_tuning_on_and_refuses_other_models(cache_dir):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(lt.ArgumentError, match="call convert"):
        ltt.warm_up(model, 8)
    ltt.warm_up(ltt.convert(model, tune="cached"), rows=[4], tune="measure", train=True)
    assert len(list(cache_dir.glob("plans/*"))) == 3 and all(module.spec.tune == "auto" for module in model)
    with pytest.raises(lt.ArgumentError, match="exactly one"):
        ltt.warm_up(model)
