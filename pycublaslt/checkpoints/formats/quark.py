"""FP8, as AMD's Quark exports it."""

import fnmatch

import numpy as np

from ..settings import Settings
from .fp8 import scaled_codes
from .reader import FLOATS, Quantized, Reader, StoredLayer

# These leave nothing to do at run time. A rotation may.
_FOLDED_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant", "autoround")


def _block(scheme: Settings, n: int, k: int) -> tuple[int, int]:
    """Returns the rows and columns that share a scale."""
    if scheme.has("bias"):
        scheme.refuse("bias is quantized, which is not supported")
    weight = scheme.section("weight")
    weight.one_of(("fp8_e4m3",), "dtype")
    if weight.one_of(("per_tensor", "per_channel"), "qscheme") == "per_tensor":
        return n, k
    weight.one_of((0, -2), "ch_axis")
    return 1, k


class Quark(Reader):
    parts = ("weight", "weight_scale", "weight_zero_point")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.section("export").one_of(("real_quantized",), "weight_format", default="real_quantized")
        given = settings.data.get("algo_config")
        for algorithm in [given] if isinstance(given, dict) else settings.get(list, "algo_config", default=[]):
            Settings(settings.path, {"algo_config": algorithm}).section("algo_config").one_of(
                _FOLDED_ALGORITHMS, "name"
            )
        self._by_name = settings.section("layer_quant_config").sections()
        by_class = settings.section("layer_type_quant_config").sections()
        self._usual = by_class.get("Linear") or settings.section("global_quant_config")
        for scheme in (self._usual, *self._by_name.values(), *by_class.values()):
            if scheme.has("weight"):
                _block(scheme, 1, 1)

    def read(self, layer: StoredLayer) -> Quantized:
        matching = (scheme for pattern, scheme in self._by_name.items() if fnmatch.fnmatchcase(layer.name, pattern))
        scheme, part = self._by_name.get(layer.name) or next(matching, self._usual), "weight_zero_point"
        if part in layer.tensors and layer.array(part, ("I32", *FLOATS), (), (None,)).astype(np.float32).any():
            layer.refuse("is not zero, which float codes do not support", part)
        return scaled_codes(layer, lambda n, k: _block(scheme, n, k))
