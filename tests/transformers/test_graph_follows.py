"""`graph_decode` follows every change to a model, and its graphs neither disturb other threads nor leak memory."""

import contextlib
import itertools
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import graph_decode, release_graph  # noqa: E402
from pycublaslt.transformers.model_state import ModelState  # noqa: E402
from tests.support.families import TOKENS, made  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

LLAMA = "LlamaForCausalLM"


def scaled(x):
    return x


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.settings, self.scalar = inner, types.SimpleNamespace(strength=1.0), torch.tensor(1.0)

    def forward(self, x):
        return scaled(self.inner(x)) * self.settings.strength * self.scalar


def step_logits(model, loop=graph_decode, tokens=TOKENS, new_tokens=6, **callbacks):
    """Returns the logits of each step, on tokens that do not depend on them."""
    tokens = tokens.to(model.device)
    options = {"max_new_tokens": new_tokens, "eos_token_id": None, "sequence_bias": [[[5], 1e4]], "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True, **callbacks}
    return torch.stack(
        model.generate(tokens, attention_mask=torch.ones_like(tokens), custom_generate=loop, **options).logits
    )


def steered(device):
    model = ltt.fuse(ltt.convert(made("CohereForCausalLM").to(device), lt.PerChannelInt8(), skip="lm_head"))
    model.model.layers[0].mlp = Steered(model.model.layers[0].mlp).eval()
    return model


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    return steered(request.param)


CHANGES = {
    "the model's own attribute": lambda model, _: setattr(model, "logit_scale", 1.0),
    "a field of a plain object": lambda model, _: setattr(model.model.layers[0].mlp.settings, "strength", -3.0),
    "a CPU scalar": lambda model, _: model.model.layers[0].mlp.scalar.fill_(-3),
    "a global function": lambda _, patch: patch.setattr(sys.modules[__name__], "scaled", lambda x: -3 * x),
    "a class": lambda model, patch: patch.setattr(type(model.model.layers[1].mlp), "forward", lambda _, x: x),
    "a weight's format": lambda model, _: setattr(
        layer := model.model.layers[1].mlp.down_proj, "weight", -3 * layer.weight.dequantize()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls(model, change, monkeypatch):
    before = step_logits(model)
    CHANGES[change](model, monkeypatch)
    after = step_logits(model)
    assert_close(after, step_logits(model, None), 1e-4)
    assert (after - before)[1:].norm() > 0.05 * before[1:].norm()


# Each takes a function that is to be called at every step, and gives the keyword of `generate` that does so.
CALLBACKS = {
    "a logits processor": lambda call: {"logits_processor": [lambda tokens, scores: call() or scores]},
    "a streamer": lambda call: {"streamer": types.SimpleNamespace(put=lambda tokens: call(), end=lambda: None)},
    "a function inside transformers' processor": lambda call: {"prefix_allowed_tokens_fn": lambda *_: call() or [5]},
}


@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_by_a_callback_during_a_call(backend, change, callback):
    def logits(loop, at_call):
        model, calls = steered(backend.device), itertools.count()

        def call():
            if next(calls) == at_call:
                CHANGES[change](model, patch)

        with pytest.MonkeyPatch.context() as patch:
            return step_logits(model, loop, **CALLBACKS[callback](call))

    found = logits(graph_decode, 3)
    assert_close(found, logits(None, 3), 1e-4)
    assert (found - logits(None, None))[-1].norm() > 0.05 * found[-1].norm()


@pytest.mark.parametrize("change", CHANGES)
def test_the_snapshot_between_steps_notices_a_change_and_nothing_else(change, monkeypatch):
    """The CPU runs no graph, so only this test shows there that a stale one would be recorded again."""
    model = steered("cpu")
    step_logits(model)
    state = ModelState(list(model.modules()))
    step_logits(model)
    assert not state.has_changed()
    CHANGES[change](model, monkeypatch)
    assert state.has_changed()


@pytest.mark.parametrize("kept_in", ["python", "a list", "a tensor"])
def test_a_module_that_counts_its_calls(model, kept_in):
    class Counting(Steered):
        def forward(self, x):
            if kept_in == "a list":
                self.count.append(None)
                return self.inner(x) * len(self.count)
            self.count += 1
            return self.inner(x) * self.count

    counting = model.model.layers[1].mlp = Counting(model.model.layers[1].mlp).eval()
    runs = []
    for loop in (graph_decode, None):
        counting.count = {"python": 0, "a list": [], "a tensor": torch.zeros((), device="cuda")}[kept_in]
        runs.append(step_logits(model, loop))
    assert_close(*runs, 1e-4)


def test_a_call_records_once_and_leaves_no_graph_behind(model):
    seen, forward = [], model.model.norm.forward

    class Counted(type(model.model.norm)):
        def forward(self, x):
            seen.append(torch.cuda.is_current_stream_capturing())
            return forward(x)

    model.model.norm.__class__ = Counted
    step_logits(model, new_tokens=20)
    assert seen == [False, True]
    layer = model.model.layers[1].mlp.down_proj
    layer.load_state_dict(
        ltt.Linear.from_weight(lt.quantize(layer.weight.dequantize(), lt.PerGroupInt4(32))).state_dict()
    )
    assert_close(step_logits(model), step_logits(model, None), 1e-4)


def test_what_a_failed_recording_has_cached_is_dropped(model):
    class Lazy(Steered):
        def forward(self, x):
            if x.shape[1] == 1 and not hasattr(self, "ramp"):
                self.ramp = torch.arange(64.0, device=x.device) / 16
                self.total = float(self.ramp.sum())
            return self.inner(x) * (self.ramp if x.shape[1] == 1 else 1)

    model.model.layers[1].mlp = Lazy(model.model.layers[1].mlp).eval()
    found = step_logits(model)
    assert model.model.layers[1].mlp.total == 126
    assert_close(found, step_logits(model, None), 1e-4)


def test_a_thread_samples_while_another_records(model):
    done = threading.Event()

    def sample():
        while not done.is_set():
            torch.multinomial(torch.ones(8, device="cuda"), 1).item()

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as afterwards:
        afterwards.callback(done.set)
        sampler, expected = pool.submit(sample), step_logits(model, None)
        for _ in range(10):
            assert_close(step_logits(model), expected, 1e-4)
    sampler.result()


@pytest.mark.gpu
def test_500_calls_from_4_threads_on_2_models():
    """The dense model's long sums make cuBLAS use its workspace, which two graphs must never share."""
    dense = made(LLAMA, hidden_size=512, intermediate_size=32768).to("cuda", torch.bfloat16)
    quantized = made(LLAMA, hidden_size=256, intermediate_size=512).to("cuda", torch.bfloat16)
    models = dense, ltt.fuse(ltt.convert(quantized, lt.PerGroupInt4(32), skip="lm_head"))
    kinds = list(itertools.product((0, 1), (1, 3, 8), ((5, 9), (40, 4), (270, 6))))

    def call(index, batch, lengths):
        tokens = torch.arange(batch * lengths[0]).view(batch, -1) % 90 + 3
        return step_logits(models[index], tokens=tokens, new_tokens=lengths[1]).cpu()

    expected, reserved, everyone = {kind: call(*kind) for kind in kinds}, [], threading.Barrier(4, timeout=120)

    def serve(seed):
        generator = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            for calls in (2 * kinds, generator.choices(kinds, k=125)):
                wrong = [kind for kind in calls if not torch.equal(call(*kind), expected[kind])]
                everyone.wait()
                reserved.append(torch.cuda.memory_reserved() + lt.scratch_usage().captured_bytes)
                everyone.wait()
                assert not wrong

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert reserved[-1] - reserved[0] <= 16 << 20
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    for model in models:
        release_graph(model)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held
