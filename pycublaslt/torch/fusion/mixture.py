"""Runs a fused block's MoE: the norm and the router in one kernel, and the residual inside the experts' last one."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...steps.norm import NormOptions
from ..decoding.router import RouterWeights
from ..decoding.step import running_step
from ..direct import PLAIN_CLASSES
from .lazy import LazyResult, LazySum, computed
from .mixture_form import MixtureForm
from .rewrites import FusedCall, GatedMlpRewrite, Rewrite, Run


@dataclass
class MixtureRewrite(Rewrite):
    form: MixtureForm
    shared: GatedMlpRewrite | None
    takes_residual: bool

    def call(self, run: Run) -> FusedCall | None:
        return None

    def inner(self) -> Sequence[Rewrite]:
        return (self.shared, self.shared.down) if self.shared else ()

    def fused(self, run: Run, x: Any) -> Any:
        places = [path and path.rpartition(".") for path in self.form.router_tensors]
        tensors: Any = [getattr(run.modules[place[0]], place[2]) if place else None for place in places]
        if x.ndim != 3 or any(place and type(each) not in PLAIN_CLASSES for place, each in zip(places, tensors)):
            return None
        x, ids, shares = self._routed(x, RouterWeights(*tensors))
        lazy = LazySum(functools.partial(self._mixed, run, x, ids, shares), x)
        result = lazy if self.takes_residual else lazy.value()
        return (result, shares.flatten(0, 1)) if self.form.returns_shares else result

    def _routed(self, x: Any, weights: RouterWeights) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the input's value, each token's experts, and their routing weights."""
        router, step = self.form.router, running_step()
        if step and isinstance(x, LazyResult) and x.is_pending_norm():
            gain, norm = x.parameters["gain"], NormOptions(x.recipe.eps, x.recipe.offset)
            if router.fits_kernel(x.x, weights, gain):
                return router.with_kernel(x.x, weights, gain, norm, step)
        x = computed(x)
        if step and router.fits_kernel(x, weights, None):
            return router.with_kernel(x, weights, None, NormOptions(0, 0), step)
        return x, *router.with_torch(x, weights)

    def _mixed(self, run: Run, x: Tensor, ids: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
        """The shared expert takes the block's residual, and its result is the residual of the routed experts."""
        if self.shared:
            shared = self.shared.take(run, x)
            if gate := self.form.parts.shared_gate:
                factors = run.modules[gate](x).sigmoid(), computed(shared)
                residual = torch.mul(*factors) if residual is None else torch.addcmul(residual, *factors)
            else:
                residual = computed(shared) if residual is None else run.add(residual, shared)
        return run.modules[self.form.parts.experts].added_to(residual, x, ids, shares)
