"""Calls of the core package bypass torch's dispatcher. Torch still learns of their writes, or they raise."""

from functools import partial

import pytest

import pycublaslt as lt

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from tests.support.tensors import assert_close, normal  # noqa: E402


def square(device, seed=0):
    return normal(32, 32, device=device, dtype=torch.float32, seed=seed)


# Each makes, from a matrix and a buffer, a call that writes the buffer.
WRITERS = {
    "matmul": lambda w, out: partial(lt.matmul, w, w, out=out),
    "amax_out": lambda w, out: partial(lt.matmul, w, w, out_dtype="fp8_e4m3", out_scale=w[0, :1], amax_out=out[0, :1]),
    "a plan": lambda w, out: partial(lt.plan_matmul(w, w).execute, w, w, out=out),
    "a layer": lambda w, out: partial(lt.Linear(w), w, out=out),
    "a quantized layer": lambda w, out: partial(lt.Linear(lt.quantize(w, lt.PerChannelInt8())), w, out=out),
    "a bound call": lambda w, out: lt.Linear(w).bind(w, out=out),
    "unscale": lambda w, out: partial(lt.LossScaler(device=str(out.device)).unscale, [out]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_moves_the_version_counter(backend, name):
    x, buffer, leaf = square(backend.device), square(backend.device), square(backend.device).requires_grad_()
    write = WRITERS[name](x, buffer)
    for _ in range(3):  # later calls take the warm path
        loss, version = (leaf * buffer).sum(), x._version
        write()
        assert x._version == version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def with_tangents(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


def faked(function, x):
    with FakeTensorMode() as mode:
        return function(mode.from_tensor(x))


def as_module(function):
    return type("Calling", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx on fakes": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "fx": lambda f, x: torch.fx.symbolic_trace(as_module(f)),
    "jit.trace": lambda f, x: torch.jit.trace(as_module(f), x),
    "export": lambda f, x: torch.export.export(as_module(f), (x,)),
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "dual tensors": with_tangents,
    "fake tensors": faked,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACERS)
def test_a_tracer_is_refused_and_told_of_the_module(backend, name):
    x, w = square(backend.device), square(backend.device, 1)
    for call in (lt.Linear(w), lt.Linear(lt.quantize(w, lt.PerChannelInt8())), lambda x: lt.matmul(x, w)):
        call(x)
        with pytest.raises(lt.Error, match="pycublaslt.torch"):
            TRACERS[name](call, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["make_fx", "make_fx before dispatch", "jit.trace", "export", "grad"])
def test_a_bound_call_is_refused_too(backend, name):
    step = lt.Linear(square(backend.device)).bind(x := square(backend.device))
    step()
    with pytest.raises(lt.UnsupportedError, match="pycublaslt.torch"):
        TRACERS[name](lambda x: x + step(), x)


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_breaks_its_graph_around_a_call(backend):
    torch.compiler.reset()
    layer = lt.Linear(w := square(backend.device))
    compiled = torch.compile(lambda x: layer(x * 2) + 1, backend="aot_eager")
    for seed in (1, 2):
        assert_close(compiled(x := square(backend.device, seed)), 2 * x.double() @ w.double().T + 1, 1e-5)


@pytest.mark.parametrize("role", ["x", "weight", "out"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.resize_(4096, 32),
        lambda t: t.resize_(8, 32),
        lambda t: t.set_(t.clone()),
        lambda t: setattr(t, "data", t.clone()),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.t_(),
        lambda t: t.set_(t.clone()) if t.is_cuda else t.share_memory_(),
    ],
)
def test_a_bound_call_raises_once_a_tensor_has_moved(backend, role, change):
    arrays = {name: square(backend.device) for name in ("x", "weight", "out")}
    step = lt.Linear(arrays["weight"]).bind(arrays["x"], out=arrays["out"])
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            step()
    change(arrays[role])
    with pytest.raises(lt.ArgumentError, match=f"{role} has changed"):
        step()


@pytest.mark.gpu
def test_a_result_belongs_to_the_pool_of_the_stream_that_made_it(gpu):
    x, w, side = square("cuda"), square("cuda", 1), torch.cuda.Stream()
    layer, copied = lt.Linear(w), torch.empty_like(x)
    for _ in range(2):
        y = layer(x, stream=side)
        side.synchronize()
        layer(x)  # which lets go of the last call's arrays
        gpu.stall(gpu.cupy.cuda.Stream.from_external(side))
        with torch.cuda.stream(side):
            copied.copy_(y)
        del y
        others = [torch.full_like(x, 7) for _ in range(8)]
        torch.cuda.synchronize()
        assert_close(copied, x.double() @ w.double().T, 1e-5)
        del others
