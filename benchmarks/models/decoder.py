"""One token of a decoder with Llama 3 8B's shapes under a CUDA graph, and the host time of the torch module."""

import functools
from pathlib import Path

import cupy
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycublaslt as lt
import pycublaslt.torch as ltt

from .. import humming_peer
from ..measure import check, device_times, host_times, normal
from ..report import Report

BLOCKS, HIDDEN, INNER, VOCABULARY, CONTEXT = 32, 4096, 14336, 128256, 1024
SHAPES = [(6144, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]  # qkv, output, gate and up, down
INT4, EPS = lt.PerGroupInt4(128), 1e-5


def quantized(dense):
    """With absmax scales a row does not depend on the others, so gate and up get the same values joined or apart."""
    return lt.quantize(dense, INT4, scaling="absmax")


def linear(dense, **options):
    return lt.Linear(quantized(dense), **options)


class Decoder:
    """All but the blocks' linear layers. The head is BF16, as in published checkpoints, unless one is given."""

    def __init__(self):
        self.embeddings, self.head = normal(VOCABULARY, HIDDEN), normal(VOCABULARY, HIDDEN, scale=0.02)
        self.gains, self.caches = 1 + normal(2 * BLOCKS + 1, HIDDEN, scale=0.1), normal(BLOCKS, 2, 1, 8, CONTEXT, 128)
        self.angles = (CONTEXT - 1) * 5e5 ** -(torch.arange(64, device="cuda") / 64)
        self.token = torch.tensor([42], device="cuda")
        self.kernels = cupy.RawModule(
            code=Path(__file__).with_suffix(".cu").read_text(), options=(f"-DCONTEXT={CONTEXT}",)
        )
        self.kernels.compile()

    def launch(self, name, blocks, threads, *tensors):
        self.kernels.get_function(name)((blocks,), (threads,), tuple(cupy.uint64(t.data_ptr()) for t in tensors))
        return tensors[-1]

    def attend(self, qkv, cache):
        self.launch("rotate_and_cache", 48, 64, qkv, self.angles, cache)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            mixed = F.scaled_dot_product_attention(qkv[:, :HIDDEN].view(1, 32, 1, 128), *cache, enable_gqa=True)
        return mixed.reshape(1, HIDDEN)

    def logits(self, blocks):
        """With kernels of their own for the norms, the gate and the residuals."""
        update = self.embeddings[self.token]
        hidden, normed, gated = torch.zeros_like(update), torch.empty_like(update), update.new_empty(1, INNER)
        norm, gains = functools.partial(self.launch, "add_and_norm", 1, 1024, hidden), iter(self.gains)
        for (to_qkv, output, gate_and_up, down), cache in zip(blocks, self.caches):
            mixed = self.attend(to_qkv(norm(update, next(gains), normed)), cache)
            both = gate_and_up(norm(output(mixed), next(gains), normed))
            update = down(self.launch("gate", INNER // 256, 256, both, gated))
        return F.linear(norm(update, next(gains), normed), self.head)

    def fused_block(self, index, weights):
        """Our layers for a block's dense weights. They hold the norms and the gate."""
        to_qkv, output, gate_and_up, down = weights
        first, second = (lt.RMSNorm(gain, EPS) for gain in self.gains[2 * index : 2 * index + 2])
        gated = lt.Gated(linear(gate_and_up[:INNER], activation="silu"), linear(gate_and_up[INNER:]), norm=second)
        return linear(to_qkv, norm=first), linear(output), lt.MLP(gated, linear(down))

    def fused_logits(self, blocks, head=None):
        """`head` takes the place of the last norm and the BF16 head."""
        hidden = self.embeddings[self.token]
        for (to_qkv, output, mlp), cache in zip(blocks, self.caches):
            output(self.attend(to_qkv(hidden), cache), residual=hidden, out=hidden)
            mlp(hidden, residual=hidden, out=hidden)
        return head(hidden) if head else F.linear(lt.RMSNorm(self.gains[2 * len(blocks)], EPS)(hidden), self.head)

    def plain_logits(self, weights):
        """The same in float32, without those kernels."""
        hidden, gains, turn = self.embeddings[self.token].float(), iter(self.gains.float()), torch.exp(1j * self.angles)
        for (to_qkv, output, gate_and_up, down), cache in zip(weights, self.caches):
            heads = (F.rms_norm(hidden, (HIDDEN,), next(gains), EPS) @ to_qkv.float().T).view(48, 128)
            turned = torch.complex(*heads[:40].chunk(2, -1)) * turn
            q, k = torch.cat([turned.real, turned.imag], -1).split([32, 8])
            keys, values = (
                torch.cat([old[0, :, :-1].float(), new[:, None]], 1) for old, new in zip(cache, (k, heads[40:]))
            )
            mixed = (q.view(8, 4, 128) @ keys.mT / 128**0.5).softmax(-1) @ values
            hidden = hidden + mixed.view(1, HIDDEN) @ output.float().T
            gate, up = (F.rms_norm(hidden, (HIDDEN,), next(gains), EPS) @ gate_and_up.float().T).chunk(2, -1)
            hidden = hidden + (F.silu(gate) * up) @ down.float().T
        return F.rms_norm(hidden, (HIDDEN,), next(gains), EPS) @ self.head.float().T


def host_time(report):
    weight, x = normal(256, 256, scale=0.02), normal(1, 256)
    ours, peer = ltt.Linear.from_weight(quantized(weight)), humming_peer.layer("W4A16", weight)
    dense, theirs, call = (
        ltt.Linear.from_weight(weight),
        torch.nn.Linear(256, 256, False, "cuda", x.dtype),
        humming_peer.caller([peer], x, False),
    )
    check(call(peer), ours(x), 0.25)
    times = host_times(
        {
            "ours, W4A16": lambda i: ours(x),
            "Humming": lambda i: call(peer),
            "ours, dense": lambda i: dense(x),
            "nn.Linear": lambda i: theirs(x),
        }
    )
    report.rows += [{"": f"host time of an eager call: {name}", "microseconds": time} for name, time in times.items()]
    report.target("host time over Humming's", times["ours, W4A16"] / times["Humming"], at_most=1)


@torch.no_grad()
def run():
    report, decoder = Report(f"A decoder with Llama 3 8B's shapes, at position {CONTEXT}"), Decoder()
    weights = [[normal(*shape, scale=0.02) for shape in SHAPES] for _ in range(BLOCKS)]
    ours = [[ltt.Linear.from_weight(quantized(weight)) for weight in block] for block in weights]
    peers, rows = (
        [[humming_peer.layer("W4A16", weight) for weight in block] for block in weights],
        [normal(1, k) for _, k in SHAPES],
    )
    humming_peer.compile_all([([peer], x) for peer, x in zip(peers[0], rows)])
    contestants = {
        "torch BF16": [[functools.partial(F.linear, weight=weight) for weight in block] for block in weights],
        "W4A16, separate kernels": ours,
    }
    for title, pdl in (("Humming", False), ("Humming PDL", True)):
        contestants[title] = [[humming_peer.function(peer, 1, pdl) for peer in block] for block in peers]

    # On two blocks, since 32 random ones magnify every rounding. 4 bits lose about 0.11 in each layer.
    dense, stored = (
        decoder.plain_logits(weights[:2]),
        decoder.plain_logits([[layer.weight.dequantize() for layer in block] for block in ours[:2]]),
    )
    fused = [decoder.fused_block(index, block) for index, block in enumerate(weights)]
    heads = {count: linear(decoder.head, norm=lt.RMSNorm(decoder.gains[2 * count], EPS)) for count in (2, BLOCKS)}
    models = {title: (decoder.logits, blocks) for title, blocks in contestants.items()}
    models["W4A16"] = decoder.fused_logits, fused
    models["W4A16, INT4 head"] = lambda blocks: decoder.fused_logits(blocks, heads[len(blocks)]), fused
    for title, (logits, blocks) in models.items():
        limit = 0.6 if "Humming" in title else 0.2 if "head" in title else 0.03
        check(logits(blocks[:2]), stored if "W4A16" in title else dense, limit)
    times = device_times(
        {title: (lambda model: model[0](model[1]).argmax(), [model]) for title, model in models.items()}, CONTEXT
    )
    times["Humming"] = min(times["Humming"], times.pop("Humming PDL"))
    report.rows += [{"": title, "microseconds": time, "tokens a second": 1e6 / time} for title, time in times.items()]
    report.target("W4A16 over torch BF16", times["torch BF16"] / times["W4A16"], at_least=2)
    report.target("W4A16 over Humming", times["Humming"] / times["W4A16"], at_least=1.38)
    host_time(report)
    return report
