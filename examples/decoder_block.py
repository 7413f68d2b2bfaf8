"""One block of a Llama-style decoder in INT4: our layers around torch's attention. Needs torch.

For one token on a GPU, its norms, linear layers, gate and residuals take four launches in all.
"""

import sys

import torch
import torch.nn.functional as F

import pycublaslt as lt

DEVICE = "cuda" if lt.gpu_available() else "cpu"
HIDDEN, INNER, HEADS, TOKENS, EPS = 512, 1536, 4, 24, 1e-5


def attend(qkv, cache):
    """Causal attention, for a prompt or for one more token. It adds the new keys and values to the list `cache`."""
    q, k, v = qkv.view(len(qkv), 3, HEADS, -1).permute(1, 2, 0, 3)
    cache.append((k, v))
    keys, values = (torch.cat(parts, dim=1) for parts in zip(*cache))
    mixed = F.scaled_dot_product_attention(q, keys, values, is_causal=len(cache) == 1)
    return mixed.transpose(0, 1).reshape(len(qkv), HIDDEN)


class Block:
    def __init__(self, weights, gains):
        self.qkv = lt.Linear(weights["qkv"], norm=lt.RMSNorm(gains[0], EPS))
        self.output = lt.Linear(weights["output"])
        gate, up = lt.Linear(weights["gate"], activation="silu"), lt.Linear(weights["up"])
        self.mlp = lt.MLP(lt.Gated(gate, up, norm=lt.RMSNorm(gains[1], EPS)), lt.Linear(weights["down"]))
        self.cache = []

    def __call__(self, hidden):
        """Updates `hidden` [tokens, HIDDEN] in place."""
        self.output(attend(self.qkv(hidden), self.cache), residual=hidden, out=hidden)
        return self.mlp(hidden, residual=hidden, out=hidden)


def in_float64(hidden, weights, gains):
    w, hidden = {name: weight.dequantize().double().T for name, weight in weights.items()}, hidden.double()
    normed = F.rms_norm(hidden, (HIDDEN,), gains[0].double(), EPS)
    hidden = hidden + attend(normed @ w["qkv"], []) @ w["output"]
    normed = F.rms_norm(hidden, (HIDDEN,), gains[1].double(), EPS)
    return hidden + (F.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).bfloat16()


def main():
    torch.manual_seed(0)
    shapes = {"qkv": (3 * HIDDEN, HIDDEN), "output": (HIDDEN, HIDDEN), "down": (HIDDEN, INNER)}
    shapes |= {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN)}
    weights = {name: lt.quantize(normal(n, k, scale=k**-0.5), lt.PerGroupInt4(128)) for name, (n, k) in shapes.items()}
    gains, tokens = 1 + normal(2, HIDDEN, scale=0.1), normal(TOKENS, HIDDEN)

    block = Block(weights, gains)
    prompt, later = tokens[:-4], tokens[-4:].split(1)
    result = torch.cat([block(part.clone()) for part in (prompt, *later)])
    reference = in_float64(tokens, weights, gains)
    error = (result - reference).norm() / reference.norm()
    print(f"A prompt and four tokens on {DEVICE}: relative error {error:.1e} against float64")
    if not error < 1e-2:
        sys.exit("the error is above 1e-02")


if __name__ == "__main__":
    main()
