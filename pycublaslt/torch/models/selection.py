"""Decides which of a model's layers are converted and quantized, for `convert`, the plug-in and the command line."""

import warnings
from collections.abc import Iterable

from torch import nn

from ...checkpoints.selection import routers, skipped
from ...errors import ArgumentError
from ..annotations import DuckModule
from ..experts.gates import layout_of
from ..experts.module import QuantizedExperts
from ..layer_types import check_convertible, is_linear, is_transposed, linear_layers, why_not_linear
from ..names import by_cause
from ..transformers_private import declared_ties, output_heads

_ADAPTER_PARTS = {"lora_A", "lora_B"}


def heads_of(model: nn.Module, must_exist: bool = False) -> list[DuckModule]:
    """Returns the linear layers that are the output heads of the transformers models inside this model."""
    heads = [layer for head in output_heads(model) for layer in head.modules() if is_linear(layer)]
    if must_exist and not heads:
        raise ArgumentError("head: the model has no transformers output head that is a linear layer; leave out head")
    return list(dict.fromkeys(heads))


class Selection:
    """The result of applying `skip` and the default rules to a model. Creating it changes nothing.

    Attributes:
        layers: The linear layers that become pycublaslt's, with their names.
        kept_dense: Those of `layers` that a policy does not apply to, with the reasons.
        experts: The modules of experts that a policy applies to, with their names and layouts.
        unsupported: By name, the reason why a module stays as it is although it was not skipped.
    """

    def __init__(self, model: nn.Module, skip: str | Iterable[str], quantizes: bool) -> None:
        layers, self._modules = linear_layers(model), dict(model.named_modules(remove_duplicate=False))
        others = {name: module for name, module in self._modules.items() if name not in layers}
        layouts = {name: layout for name, module in others.items() if quantizes and (layout := layout_of(module))}
        causes = {name: why_not_linear(name, module) for name, module in others.items() if name not in layouts}
        self.unsupported = {name: cause for name, cause in causes.items() if cause}
        converted = [name for name, module in others.items() if isinstance(module, QuantizedExperts)]
        names = [*self.unsupported, *layouts, *converted, *layers]
        self._skipped = {self._modules[name] for name in skipped(names, skip)}

        self.layers = {module: name for name, module in layers.items() if module not in self._skipped}
        for module in self._tied_outside(model, list(filter(is_transposed, self.layers))):
            self.unsupported[self.layers.pop(module)] = "a Conv1D that is tied to another kind of module"
        self.experts = {others[n]: (n, layout) for n, layout in layouts.items() if others[n] not in self._skipped}
        self.kept_dense: dict[nn.Module, str] = {}
        if quantizes:
            self.unsupported |= dict.fromkeys(converted, "quantized already")
            self._keep_dense(model)

        if not layers and not layouts:
            found = "".join(f"; {name or 'it'} is {cause}" for name, cause in list(self.unsupported.items())[:1])
            raise ArgumentError(f"model has no nn.Linear or Conv1D to convert{found}")
        for module, name in self.layers.items():
            check_convertible(name, module)
        for module, (name, _) in self.experts.items():
            if "forward" in vars(module):
                raise ArgumentError(f"model: {name!r} has had its forward replaced, as by offloading; pass it in skip=")

    @staticmethod
    def _tied_outside(model: nn.Module, group: list[DuckModule]) -> list[DuckModule]:
        """Returns the modules of the group whose weight is also a parameter of a module outside it."""
        outside = set(model.modules()) - set(group)
        held = {id(parameter) for module in outside for parameter in module.parameters(recurse=False)}
        return [module for module in group if id(module._parameters.get("weight")) in held]

    def _keep_dense(self, model: nn.Module) -> None:
        reasons = dict.fromkeys(declared_ties(model), "a tied weight")
        reasons |= {self._modules[name]: "a router" for name in routers(self._modules)}
        reasons |= {each: "an adapter" for name, each in self._modules.items() if _ADAPTER_PARTS & {*name.split(".")}}
        reasons |= dict.fromkeys(heads_of(model), "the output head")
        self.kept_dense = {module: reasons[module] for module in self.layers if module in reasons}
        for module in self._tied_outside(model, self.quantized):
            self.kept_dense[module] = "a tied weight"
            self.unsupported[self.layers[module]] = "tied to a module that stays dense"

    @property
    def quantized(self) -> list[DuckModule]:
        """The linear layers that a policy applies to."""
        return [module for module in self.layers if module not in self.kept_dense]

    def check_not_skipped(self, heads: list[DuckModule]) -> None:
        if self._skipped.intersection(heads):
            raise ArgumentError("skip names the output head, but head gives it a policy; pass only one of them")

    def report(self, actor: str) -> None:
        """Warns of the modules that stay as they are against the request, and keeps all the reasons for `summary`."""
        unasked = {name: why for name, why in self.unsupported.items() if self._modules[name] not in self._skipped}
        if self.experts:  # a router would stay dense in any case
            in_routers = routers(self._modules)
            unasked = {name: why for name, why in unasked.items() if name not in in_routers}
        if unasked:
            warnings.warn(
                f"{actor} leaves these weights as they are: {by_cause(unasked)}. Pass them in skip= to silence this "
                "warning",
                stacklevel=3,
            )
        reasons = self.kept_dense | {self._modules[name]: why for name, why in unasked.items()}
        for module, reason in (reasons | dict.fromkeys(self._skipped, "named in skip")).items():
            module._why_dense = reason
