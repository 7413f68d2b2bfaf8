"""FP8 with a scale for each block, row or weight, as transformers, DeepSeek, GPTQModel and FBGEMM write it.

Such a checkpoint may have its experts in MXFP4.
"""

from collections.abc import Callable

import numpy as np

from ...quant.fields import ONE_A_BYTE
from ..settings import Settings
from .mxfp4 import MX_GROUP, mxfp4_layer
from .reader import EXPONENTS, FLOATS, Overrides, Quantized, Reader, StoredLayer, as_floats

_SCALES = ("weight_scale_inv", "weight_scale", "scale")  # whatever its name, each multiplies unless the config says so
_E4M3_NAMES = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn")
_METHOD, _SEMANTICS, _BLOCK = "weight_scale_method", "weight_scale_semantics", "weight_block_size"


def _block(settings: Settings, n: int, k: int) -> tuple[int, int]:
    """Returns the rows and columns that share a scale."""
    method = settings.one_of(("tensor", "row", "block"), _METHOD, default="block" if settings.has(_BLOCK) else "tensor")
    return settings.block(_BLOCK) if method == "block" else (1 if method == "row" else n, k)


def _divides(settings: Settings) -> bool:
    if settings.has(_METHOD) and not settings.has(_SEMANTICS):
        settings.refuse(f"{_METHOD} is set without {_SEMANTICS}, so its scales might multiply or divide")
    return settings.has(_SEMANTICS) and bool(settings.one_of(("inverse",), _SEMANTICS))


def scaled_codes(
    layer: StoredLayer, block_of: Callable[[int, int], tuple[int, int]], part: str = "weight_scale"
) -> Quantized:
    """Reads E4M3 codes that are scaled by the tensor `part`.

    `block_of` takes N and K, and gives the rows and columns of one scale.
    """
    codes = layer.array("weight", ("F8_E4M3",), (None, None))
    shape, block = (len(codes), codes.shape[1]), block_of(*codes.shape)
    scales = layer.by_block(part, FLOATS + EXPONENTS, shape, block)
    return Quantized("fp8_e4m3", shape, codes, ONE_A_BYTE, block[1], scales)


class Fp8(Reader):
    parts = ("weight", *_SCALES)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.one_of(_E4M3_NAMES, "fmt", default="e4m3")
        self._has_fp4_experts = settings.one_of(("fp8", "fp4"), "expert_dtype", default="fp8") == "fp4"
        settings.one_of(("float", "ue8m0"), "scale_fmt", default="float")
        settings.refuse_extras()
        _block(settings, 1, 1)
        _divides(settings)
        self.overrides = Overrides(settings)

    def read(self, layer: StoredLayer) -> Quantized:
        settings = self.settings.overridden(self.overrides.of(layer.name))
        if self._has_fp4_experts and ".experts." in f".{layer.name}":
            found = mxfp4_layer(layer, layer.only(*_SCALES))
        else:
            found = scaled_codes(layer, lambda n, k: _block(settings, n, k), layer.only(*_SCALES))
        if not _divides(settings):
            return found
        with np.errstate(all="ignore"):  # a result that is not finite is refused later
            return found._replace(scales=1 / as_floats(found.scales).astype(np.float32))


class Mxfp8(Fp8):
    def __init__(self, settings: Settings) -> None:
        super().__init__(Settings(settings.path, {_BLOCK: [1, MX_GROUP]}).overridden(settings))


class FbgemmFp8(Reader):
    parts = ("weight", "weight_scale")

    def read(self, layer: StoredLayer) -> Quantized:
        scales = layer.tensors.get("weight_scale")
        if scales and scales.shape[:-1] == (1,):  # Llama 4's stacks have the down projection's in the other orientation
            column = scales.derived(scales.dtype, scales.shape[::-1], lambda: scales.array().T)
            layer = layer._replace(tensors={**layer.tensors, "weight_scale": column})
        return scaled_codes(layer, lambda n, k: (1, k))
