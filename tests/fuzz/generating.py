"""Random calls of the attention, router and sampling kernels: python -m tests.fuzz.generating.

Attention and the router are compared with float64 NumPy, and sampling with transformers' own logits processors.
"""

import argparse
import contextlib
import itertools
import random
import time
from unittest import mock

import numpy as np
import torch
import transformers

from pycublaslt.steps.norm import NormOptions
from pycublaslt.torch.decoding import attention, launching
from pycublaslt.torch.decoding.attention import Formula, Operands, Rotation
from pycublaslt.torch.decoding.router import Groups, Router, RouterWeights
from pycublaslt.torch.decoding.step import DecodeStep
from pycublaslt.transformers.sampling import KernelSampler, Sampler, sampler_for


def exact(tensor):
    return None if tensor is None else tensor.double().cpu().numpy()


def rounded(values, dtype):
    return exact(torch.from_numpy(values).to(dtype))


def assert_within(found, expected, bound, what):
    wrong = ~(abs(exact(found) - expected) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} elements of {what} are wrong, first {np.argwhere(wrong)[0]}"


class Draws(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.dtype = self.choice([torch.float16, torch.bfloat16])

    def flip(self):
        return self.random() < 0.5

    def normal(self, *shape, scale=1.0, dtype=None):
        return (scale * torch.randn(shape, generator=self.generator)).to(self.device, dtype or self.dtype)

    @contextlib.contextmanager
    def some_gpu(self):
        """Half of the cases run as on a GPU without clusters, and with 99 KB of shared memory."""
        is_older, split = self.flip(), self.choice([1, 2, 4, 8])
        smaller = {"shared_bytes": 99 << 10} if is_older else {}
        with (
            mock.patch.object(
                launching, "has_clusters", lambda device: not is_older and device.architecture.has_clusters
            ),
            mock.patch.object(
                attention, "_prepare", lambda variant, device: variant.sizes.warps_on(device._replace(**smaller))
            ),
            mock.patch.object(attention.Sizes, "split_for", lambda *_: split),
        ):
            yield


def normed(x, gain, norm):
    return x if gain is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * (norm.offset + exact(gain))


def turned(x, rotation, cosines, sines):
    result, pairs = x.copy(), rotation.columns // 2
    for pair in range(pairs):
        a, b = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + pairs)
        i, j = (pair, pair) if rotation.per_pair else (a, b)
        result[..., a] = x[..., a] * cosines[:, None, i] - x[..., b] * sines[:, None, i]
        result[..., b] = x[..., b] * cosines[:, None, j] + x[..., a] * sines[:, None, j]
    return result


def attention_reference(formula, given, position, visible, added):
    """Returns the result, the weighted sum of the values' magnitudes, and the new key."""
    norms, dtype, tables = (
        formula.norms or (None, None),
        given.queries.dtype,
        (exact(given.cosines), exact(given.sines)),
    )
    queries = rounded(
        turned(normed(exact(given.queries), given.query_gain, norms[0]), formula.rotation, *tables), dtype
    )
    keys, values = exact(given.keys[:, :, : position + 1]), exact(given.values[:, :, : position + 1])
    key = keys[:, :, position]
    if given.new_keys is not None:
        key = turned(normed(exact(given.new_keys), given.key_gain, norms[1]), formula.rotation, *tables)
        keys[:, :, position], values[:, :, position] = rounded(key, dtype), exact(given.new_values)
    result, size = np.empty_like(queries), np.empty_like(queries)
    for sequence, head in np.ndindex(queries.shape[:2]):
        row, place = sequence % len(visible), (sequence, head * keys.shape[1] // queries.shape[1])
        seen = np.flatnonzero(visible[row])
        scores = keys[place][seen] @ queries[sequence, head] * formula.scale
        scores = (np.tanh(scores / formula.soft_cap) * formula.soft_cap if formula.soft_cap else scores) + added[
            row, seen
        ]
        weights = np.exp(scores - scores.max())
        weights /= weights.sum() + (0 if given.sinks is None else np.exp(float(given.sinks[head]) - scores.max()))
        result[sequence, head], size[sequence, head] = weights @ values[place][seen], weights @ abs(values[place][seen])
    return result if given.gates is None else result / (1 + np.exp(-exact(given.gates))), size, key


def attention_case(seed, device, positions=(0, 1, 15, 16, 17, 130, 1023, 2500)):
    draw = Draws(seed, device)
    width, group = draw.choice([16, 64, 80, 96, 128, 128, 256]), draw.choice([1, 2, 3, 4, 7, 8, 12, 17])
    batch, kv_heads, appends = draw.choice([1, 3]), draw.choice([1, 2]), draw.random() < 0.8
    rotation = Rotation(draw.choice([0, width // 4, width, width]) * appends, draw.flip(), draw.flip())
    norms = (NormOptions(1e-6, 1.0), NormOptions(0.25, 0.0)) if appends and draw.flip() else ()
    formula = Formula(0.8 * width**-0.5, draw.choice([0.0, 2.0]), rotation, norms)
    has_gates, mask_dtype = draw.flip(), draw.choice([torch.bool, torch.bool, draw.dtype, torch.float32])
    fixed = {"sinks": draw.normal(kv_heads * group, dtype=torch.float32) if draw.flip() else None}
    if norms:
        fixed |= {"query_gain": draw.normal(width, scale=0.3), "key_gain": draw.normal(width)}
    if rotation.columns:
        angles = draw.normal(draw.choice([1, batch]), rotation.columns, scale=3, dtype=torch.float32)
        table_dtype = draw.choice([draw.dtype, torch.float32])
        fixed |= {"cosines": angles.cos().to(table_dtype), "sines": angles.sin().to(table_dtype)}
    with draw.some_gpu():
        for position in positions:
            rows = draw.normal(batch, 2 * kv_heads * (group + 1), width)
            queries, gates = rows[:, : 2 * kv_heads * group : 2], rows[:, 1 : 2 * kv_heads * group : 2]
            new = dict(zip(("new_keys", "new_values"), rows[:, 2 * kv_heads * group :].chunk(2, 1))) if appends else {}
            indices = np.arange(capacity := position + draw.choice([1, 40]))
            firsts = [draw.choice([0, draw.randint(0, position)]) for _ in range(draw.choice([1, batch]))]
            used = (indices >= np.array(firsts)[:, None]) & (indices <= position)
            holes = exact(draw.normal(*used.shape)) > 1
            visible = used & (~holes | (indices == position) | (indices == np.array(firsts)[:, None]))
            mask, added = torch.from_numpy(visible).to(device), np.zeros(used.shape)
            if mask_dtype is not torch.bool:
                added = exact(numbers := draw.normal(*used.shape, dtype=mask_dtype))
                mask = numbers.masked_fill(~mask, draw.choice([-torch.inf, torch.finfo(mask_dtype).min]))
            unused = ~used | (indices == position) & appends if device == "cuda" else indices[None] > position
            unused = torch.from_numpy(unused).to(device)[:, None, :, None]
            cache = [draw.normal(batch, kv_heads, capacity, width).masked_fill(unused, torch.nan) for _ in range(2)]
            given = Operands(queries, *cache, mask[:, None, None], gates=gates if has_gates else None, **new, **fixed)
            check_attention(formula, given, position, visible, added)


def check_attention(formula, given, position, visible, added):
    expected, size, key = attention_reference(formula, given, position, visible, added)
    eps, cache = torch.finfo(given.keys.dtype).eps, (given.keys.clone(), given.values.clone())
    step = DecodeStep(None, torch.tensor(position, device=given.keys.device))
    assert attention.can_attend(given)
    found = attention.attend(formula, given, step)
    assert_within(found, expected, 2 * eps * (size + size.mean()), f"the result at {position}")
    assert_within(given.keys[:, :, position], key, eps * abs(key) + 1e-5, f"the new key at {position}")
    cache[0][:, :, position] = given.keys[:, :, position]
    if given.new_values is not None:
        cache[1][:, :, position] = given.new_values
    torch.testing.assert_close((given.keys, given.values), cache, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(attention.attend(formula, given, step), found)


def router_reference(router, logits, correction):
    scores = 1 / (1 + np.exp(-logits)) if router.sigmoid else np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    choices = (scores + (0 if correction is None else correction)).reshape(len(scores), router.groups.number, -1)
    ranks = np.sort(choices)[..., -router.groups.top :].sum(-1)
    for token, order in enumerate(np.argsort(-ranks, kind="stable")):
        choices[token, order[router.groups.kept :]] = router.groups.excluded_score
    ids = np.argsort(-choices.reshape(scores.shape), kind="stable")[:, : router.top_k]
    shares = np.take_along_axis(scores, ids, 1)
    return ids, router.scale * (
        shares if router.sum_eps is None else shares / (shares.sum(-1, keepdims=True) + router.sum_eps)
    )


def router_case(seed, device):
    draw = Draws(seed, device)
    experts, features = draw.choice([8, 32, 60, 128, 160, 512]), draw.choice([32, 2048, 2880, 7168])
    groups = Groups(4, 2, draw.choice([1, 2]), draw.choice([0.0, -np.inf])) if draw.flip() else Groups()
    top_k, rounds = min(experts // 2, draw.choice([1, 4, 8, 10])), device == "cuda" and draw.flip()
    router = Router(
        top_k, draw.flip(), groups, draw.choice([None, 0.0, 0.1]), draw.choice([1.0, 2.5]), rounds, draw.flip()
    )
    bias = draw.normal(experts) if draw.flip() else None
    correction = draw.normal(experts, scale=0.01, dtype=torch.float32).abs() if draw.flip() else None
    weights = RouterWeights(draw.normal(experts, features, scale=features**-0.5), bias, correction)
    gain = draw.normal(features) if device == "cuda" and draw.flip() else None
    norm, eps = NormOptions(1e-5, draw.choice([0.0, 1.0])), torch.finfo(draw.dtype).eps
    step, compared = DecodeStep(None, torch.zeros((), device=device)), 0
    with draw.some_gpu():
        for tokens in (1, 5, 64):
            x = result = draw.normal(tokens, features)
            if device == "cuda":
                assert router.fits_kernel(x, weights, gain)
                result, ids, shares = router.with_kernel(x, weights, gain, norm, step)
            else:
                ids, shares = router.with_torch(x, weights)
            assert_within(result, expected := normed(exact(x), gain, norm), eps * abs(expected) + 1e-7, "the norm")
            logits = exact(result) @ exact(weights.weight).T + (0 if bias is None else exact(bias))
            # A token whose choice turns on an error of float32's size has no one right answer.
            shifts = [2e-5 * sign * np.sign(exact(draw.normal(*logits.shape))) for sign in (0, 1, -1, 1, -1, 1, -1)]
            shifted = [rounded(logits + each, draw.dtype) if rounds else logits + each for each in shifts]
            (expected_ids, expected), *others = (router_reference(router, each, exact(correction)) for each in shifted)
            is_clear = np.all([((i == expected_ids) & np.isclose(s, expected, 1e-4, 0)).all(-1) for i, s in others], 0)
            assert np.array_equal(ids.cpu().numpy()[is_clear], expected_ids[is_clear])
            bound = (eps if router.rounds_shares else 2e-4) * expected[is_clear] + 1e-7
            assert_within(shares.cpu()[is_clear], expected[is_clear], bound, "the routing weights")
            compared += is_clear.sum()
    assert compared >= 35


def sampling_case(seed, device, steps=12):
    draw = Draws(seed, device)
    vocabulary, batch, samples = draw.choice([7, 96, 50257, 151936]), draw.choice([1, 5]), draw.random() < 0.8
    dtype, spread = draw.choice([draw.dtype, torch.float32]), draw.choice([0.3, 4.0])
    endings = torch.tensor([2, 5, vocabulary + 3], device=device)
    offered = [
        transformers.RepetitionPenaltyLogitsProcessor(draw.choice([0.5, 2.0]), draw.choice([None, 2])),
        transformers.MinNewTokensLengthLogitsProcessor(4, 3, endings),
        transformers.TemperatureLogitsWarper(draw.choice([0.5, 0.7, 1.5])),
        transformers.TopKLogitsWarper(draw.choice([1, 3, 50, 1024])),
        transformers.TopPLogitsWarper(draw.choice([0.0, 0.3, 0.9])),
        transformers.MinPLogitsWarper(draw.choice([0.02, 0.4])),
    ]
    processors = transformers.LogitsProcessorList(each for each in offered[: 6 if samples else 2] if draw.flip())
    limit, ending = transformers.MaxLengthCriteria(4 + steps), transformers.EosTokenCriteria(endings)
    criteria = transformers.StoppingCriteriaList([limit, ending] if draw.flip() else [limit])
    config = transformers.GenerationConfig(do_sample=samples)
    config._pad_token_tensor = torch.tensor(1)
    logits = draw.normal(steps, batch, 2, vocabulary, scale=spread, dtype=dtype)[:, :, 1]
    logits[..., :7] += 2.5 * spread  # so that tokens repeat, and sequences end
    prompt, runs = torch.tensor([[0, 3, 4, 6]] * batch, device=device), []
    for make in (sampler_for, Sampler):
        torch.manual_seed(seed)
        sampler, sequences, states = make(prompt, processors, criteria, config), prompt, []
        assert isinstance(sampler, KernelSampler) == (make is sampler_for)
        for each in logits:
            sequences = sampler.extended(sequences, each)
            states.append(sampler.state.tolist())
        runs.append((sequences.tolist(), states, float(torch.rand((), device=device))))
    assert runs[0] == runs[1], (processors, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60)
    options, start = parser.parse_args(), time.monotonic()
    for seed in itertools.count(options.seed):
        print(f"seed {seed}", flush=True)
        for case in (attention_case, router_case, sampling_case):
            case(seed, "cuda")
        if time.monotonic() - start > options.seconds:
            return


if __name__ == "__main__":
    main()
