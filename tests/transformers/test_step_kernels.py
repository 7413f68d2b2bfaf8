"""The kernels of a decode step, on the fuzzer's first seeds. The CPU runs torch's forms of the same formulas."""

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from pycublaslt.torch.decoding import attention  # noqa: E402
from pycublaslt.transformers.sampling import KernelSampler, sampler_for  # noqa: E402
from tests.fuzz.generating import attention_case, router_case, sampling_case  # noqa: E402


@pytest.mark.parametrize("seed", range(28))
def test_attention(backend, seed):
    attention_case(seed, backend.device, *[(0, 17, 130)] if backend.device == "cpu" else [])


@pytest.mark.gpu
def test_attention_at_every_length():
    attention_case(3, "cuda", range(300))


def test_a_key_that_is_left_out_is_noticed(backend, monkeypatch):
    attend = attention.attend

    def shorter(formula, given, step):
        mask = given.mask.clone()
        mask[..., int(step.position)] = False if mask.dtype is torch.bool else -torch.inf
        return attend(formula, given._replace(mask=mask), step)

    monkeypatch.setattr(attention, "attend", shorter)
    with pytest.raises(AssertionError, match="of the result at 17 are wrong"):
        attention_case(0, backend.device, [17])


@pytest.mark.parametrize("seed", range(20))
def test_the_router(backend, seed):
    router_case(seed, backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 120, 20))
def test_sampling_gives_the_tokens_of_transformers(first):
    for seed in range(first, first + 20):
        sampling_case(seed, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_no_distribution_are_reported(value):
    prompt, logits = torch.ones(2, 1, dtype=torch.long, device="cuda"), torch.zeros(2, 3000, device="cuda")
    logits[1, 0 if value < 0 else 2000 :] = value
    sampler = sampler_for(prompt, [], [], transformers.GenerationConfig(do_sample=True))
    sampler.extended(prompt, logits)
    assert sampler.state[1].tolist() == [1, -1]
    greedy = sampler_for(prompt, [], [], transformers.GenerationConfig())
    assert greedy.extended(prompt, logits)[:, -1].tolist() == logits.argmax(-1).tolist()


@pytest.mark.gpu
def test_processors_that_the_kernel_lacks_are_left_to_torch():
    top_k, top_p = transformers.TopKLogitsWarper, transformers.TopPLogitsWarper
    prompt, config = torch.ones(1, 1, dtype=torch.long, device="cuda"), transformers.GenerationConfig(do_sample=True)
    for processors in (
        [top_p(0.5), top_k(3)],
        [top_k(3), top_k(2)],
        [top_k(2000)],
        [top_k(3, filter_value=-5.0)],
        [top_p(0.5, min_tokens_to_keep=2)],
        [type("Own", (top_k,), {})(3)],
    ):
        assert not isinstance(sampler_for(prompt, processors, [], config), KernelSampler)
