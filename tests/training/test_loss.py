"""`linear_cross_entropy`, against torch's own operators in float64."""

import pytest

import pycublaslt as lt

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.layers.operations import loss as operation  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402


def operands(device, dtype, classes=200, rows=(3, 15), width=40):
    shapes = (*rows, width), (classes, width), (classes,)
    tensors = [(normal(*shape, device=device, dtype=dtype) / 2).requires_grad_() for shape in shapes]
    targets = torch.randint(classes, rows, generator=torch.Generator().manual_seed(0))
    targets.view(-1)[::4] = -100
    return *tensors, targets.to(device)


def exact_loss(x, weight, bias, targets, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    return F.cross_entropy(logits.flatten(0, -2), targets.cpu().flatten(), **options)


def compare(loss, tensors, targets, limit, factor=1.0, **options):
    wide = [each.detach().double().cpu().requires_grad_() for each in tensors]
    expected = exact_loss(*wide, targets, **options).view(loss.shape)
    assert_close(loss, expected, limit)
    dy = factor * (1 + normal(*loss.shape, 1, dtype=torch.float64)[..., 0].abs())
    for found, exact, tensor in zip(
        torch.autograd.grad(loss, tensors, dy.to(loss)), torch.autograd.grad(expected, wide, dy), tensors
    ):
        assert found.dtype == tensor.dtype
        assert_close(found, exact, limit)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("dtype", "classes", "softcap", "limit"),
    [
        (torch.float32, 200, None, 2e-5),
        (torch.float32, 9001, 3.0, 5e-5),
        (torch.float64, 7, 2.0, 1e-11),
        (torch.bfloat16, 203, None, 0.04),
        (torch.float16, 200, 30.0, 0.005),
    ],
)
def test_the_loss_and_every_gradient(device, monkeypatch, dtype, classes, softcap, limit, reduction):
    monkeypatch.setattr(operation, "_MOST_CHUNK_ROWS", 16)
    *tensors, targets = operands(device, dtype, classes)
    loss = ltt.linear_cross_entropy(*tensors[:2], targets, tensors[2], reduction=reduction, softcap=softcap)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    compare(loss, tensors, targets, limit, softcap=softcap, reduction=reduction)
    with torch.no_grad():
        assert torch.equal(
            ltt.linear_cross_entropy(*tensors[:2], targets, tensors[2], reduction=reduction, softcap=softcap), loss
        )


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.06), (torch.float16, 0.01)])
def test_autocast_with_a_loss_scale(device, dtype, limit):
    *tensors, targets = operands(device, torch.float32)
    with torch.autocast(device, dtype):
        loss = ltt.linear_cross_entropy(*tensors[:2], targets.int(), tensors[2])
    compare(loss, tensors, targets, limit, factor=65536.0)


def test_a_quantized_weight_and_another_ignored_index(device):
    x, weight, bias, targets = operands(device, torch.float32, 203, width=64)
    head = ltt.Linear.from_weight(lt.quantize(weight.detach(), lt.PerChannelInt8()), bias)
    loss = ltt.linear_cross_entropy(x, head.weight, targets := targets.clamp(min=0), ignore_index=0)
    wide = x.detach().double().cpu().requires_grad_()
    (expected := exact_loss(wide, head.weight.dequantize().double().cpu(), None, targets, ignore_index=0)).backward()
    assert_close(loss, expected, 2e-5)
    assert_close(torch.autograd.grad(loss, x)[0], wide.grad, 2e-5)


@pytest.mark.parametrize("rows", [(3, 15), (0, 4)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_without_any_target_it_gives_what_torch_gives(device, rows, reduction):
    x, weight, _, targets = operands(device, torch.float32, rows=rows)
    loss = ltt.linear_cross_entropy(x, weight, targets.fill_(-100), reduction=reduction)
    expected = F.cross_entropy(F.linear(x, weight).flatten(0, 1), targets.flatten(), reduction=reduction).view(
        loss.shape
    )
    torch.testing.assert_close(loss, expected, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, weight)) for each in (loss, expected)))


@pytest.mark.parametrize("target", [203, 207, -1, 2**32 + 5, -(2**62)])
def test_a_target_outside_the_vocabulary_gives_nan(device, target):
    x, weight, _, targets = operands(device, torch.bfloat16, 203)
    targets[1, 2] = target
    losses = ltt.linear_cross_entropy(x, weight, targets, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[1, 2]]
    (loss := ltt.linear_cross_entropy(x, weight, targets)).backward()
    assert loss.isnan() and weight.grad.isnan().all()


def test_masked_classes_a_second_backward_pass_and_the_compiler(device):
    *tensors, targets = operands(device, torch.float32)
    tensors[2].data[150:], targets = -torch.inf, targets.clamp(max=149)
    torch.compiler.reset()
    for function in (
        ltt.linear_cross_entropy,
        torch.compile(ltt.linear_cross_entropy, fullgraph=True, backend="aot_eager"),
    ):
        compare(function(*tensors[:2], targets, tensors[2]), tensors, targets, 2e-5)
    loss = ltt.linear_cross_entropy(*tensors[:2], targets)
    assert torch.equal(*(torch.autograd.grad(3 * loss, tensors[1], retain_graph=True)[0] for _ in range(2)))


def test_bad_arguments():
    x, weight, bias, targets = operands("cpu", torch.float32)
    good = {"x": x, "weight": weight, "targets": targets}
    for change in (
        {"targets": targets[1:]},
        {"targets": targets.float()},
        {"weight": weight.T},
        {"weight": weight.half()},
        {"bias": bias[1:]},
        {"reduction": "average"},
        {"softcap": 0},
        {"ignore_index": None},
        {"x": None},
    ):
        with pytest.raises(lt.Error, match=next(iter(change))):
            ltt.linear_cross_entropy(**good | change)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_second_derivative_raises(reduction):
    x, weight, bias, targets = operands("cpu", torch.float32)
    loss = ltt.linear_cross_entropy(x.tanh(), weight, targets, bias, reduction=reduction)
    with pytest.raises(lt.UnsupportedError, match="second derivative"):
        torch.autograd.grad(loss.sum(), x, create_graph=True)
