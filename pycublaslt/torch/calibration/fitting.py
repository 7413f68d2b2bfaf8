"""Fits the weights that share an input to a sample of it, from both streams.

With X the dense model's inputs and Z the quantized model's, the Hessian is ZᵀZ. Before a weight W is rounded, it moves
part of the way to the one that turns Z into X Wᵀ, and so makes up for the errors of the layers before it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...quant.calibrated import damping
from ..decoding.launching import has_tensor_cores_for
from .tracing import Call

# A few tokens have inputs a thousand times the usual size, and would decide the result. None counts for more than this
# many median ones. A sequence's first token counts for just that much, since every later token attends to it.
_LARGEST_TOKEN = 4
_DRIFT = 0.5  # the share of the earlier layers' error that a layer makes up for; all of it would fit the sample's noise
# A small sample is trusted less. The Hessian's diagonal grows as if there were further tokens whose features are
# uncorrelated: this many for each feature with the sample's own sizes, and this many with equal sizes.
_OWN_PRIOR, _EVEN_PRIOR = 0.25, 16
_FEWEST_TOKENS = 8


def has_every_token(x: Tensor, call: Call) -> bool:
    """Whether a layer's rows are the block's tokens, and not some that were routed to it."""
    return x.shape[:-1].numel() == call.tokens.numel()


def row_factors(x: Tensor, call: Call | None = None) -> Tensor:
    """Returns how much each row of a layer's input counts, as [rows, 1]. Padding, and a row that overflowed, get 0."""
    sizes = torch.linalg.vector_norm(x, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32)).flatten().float()
    counts, limits = sizes.isfinite() & (sizes > 0), torch.ones_like(sizes)
    if call and len(call.tokens) == 2 and has_every_token(x, call):
        is_real = torch.ones(call.tokens, dtype=torch.bool, device=x.device)
        if call.mask is not None and call.mask.shape == call.tokens:
            is_real = call.mask.to(x.device) != 0
        counts &= is_real.flatten()
        limits = limits.masked_fill((is_real.cumsum(1) == 1).flatten(), torch.inf)
    middle = (counts.sum(0, keepdim=True) - 1).clamp(min=0) // 2  # `nanmedian` would wait for the GPU
    factors = _LARGEST_TOKEN * sizes.where(counts, torch.inf).sort().values[middle] / sizes
    return factors.minimum(limits).where(counts, 0)[:, None]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype is torch.float32:
        total.addmm_(left.T, right)
    else:
        torch.addmm(total, left.T, right, out_dtype=torch.float32, out=total)


class Statistics:
    """The sums over a sample, for dense weights [N, K] that share their input."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights, (n, k) = weights, weights[0].shape
        # BF16 has the range for these products, which FP16 lacks.
        self._dtype = torch.bfloat16 if has_tensor_cores_for(weights[0]) else torch.float32
        # Zᵀ (X - Z) has K columns, and its product with a narrow weight has fewer.
        self._narrow = weights[0].to(self._dtype) if len(weights) == 1 and n < k else None
        self._hessian = weights[0].new_zeros(k, k, dtype=torch.float32)
        self._drift = weights[0].new_zeros(k, k if self._narrow is None else n, dtype=torch.float32)
        self._tokens = weights[0].new_zeros((), dtype=torch.int64)

    def add(self, x: Tensor, z: Tensor, factors: Tensor) -> None:
        """Takes the same tokens from the dense stream and from the quantized one."""
        factors = factors.to(self._hessian.device)
        x, z = (each.reshape(len(factors), -1).to(factors.device) for each in (x, z))
        gap, z = (
            torch.mul(each, factors, out=z.new_empty(z.shape, dtype=self._dtype)).nan_to_num_(0, 0, 0)
            for each in (x - z, z)
        )
        _add_product(self._hessian, z, z)
        _add_product(self._drift, z, gap if self._narrow is None else F.linear(gap, self._narrow))
        self._tokens += factors.count_nonzero()

    def finished(self) -> tuple[list[Tensor], Tensor | None]:
        """Returns the weights to round, and their Hessian. It is None if the sample says too little."""
        hessian, drift, tokens = self._hessian, self._drift, int(self._tokens)
        del self._hessian, self._drift
        if tokens < _FEWEST_TOKENS or not 0 < float(hessian.trace()) < torch.inf:
            return list(self._weights), None
        diagonal = hessian.diagonal()
        sizes = diagonal + (_OWN_PRIOR * len(hessian) * diagonal + _EVEN_PRIOR * diagonal.mean()) / tokens
        diagonal.copy_(sizes + damping(sizes))
        factor = torch.linalg.cholesky(hessian)
        for triangle, is_upper in ((factor, False), (factor.T, True)):  # `cholesky_solve` would copy the factor
            drift = torch.linalg.solve_triangular(triangle, drift, upper=is_upper)
        moves = drift.T.mul_(_DRIFT).to(self._weights[0].dtype)
        diagonal.copy_(sizes)
        return [each.addmm(each, moves) if self._narrow is None else each + moves for each in self._weights], hessian
