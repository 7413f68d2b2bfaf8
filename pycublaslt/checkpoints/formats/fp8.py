"""FP8 with a scale for each block, row or weight, as transformers, DeepSeek and GPTQModel write it."""

import numpy as np

from ...quant.fields import ONE_A_BYTE
from ..settings import Settings
from .reader import EXPONENTS, FLOATS, Layer, Overrides, Quantized, Reader, as_floats

_SCALES = ("weight_scale_inv", "weight_scale", "scale")  # whatever its name, each multiplies unless the config says so
_METHOD, _SEMANTICS, _BLOCK = "weight_scale_method", "weight_scale_semantics", "weight_block_size"


def _block(settings: Settings, n: int, k: int) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    method = settings.one_of(("tensor", "row", "block"), _METHOD, default="block" if settings.has(_BLOCK) else "tensor")
    return settings.block(_BLOCK) if method == "block" else (1 if method == "row" else n, k)


def _divides(settings: Settings) -> bool:
    if settings.has(_METHOD) and not settings.has(_SEMANTICS):
        settings.refuse(f"{_METHOD} is set without {_SEMANTICS}, so its scales might multiply or divide")
    return settings.has(_SEMANTICS) and bool(settings.one_of(("inverse",), _SEMANTICS))


class Fp8(Reader):
    parts = ("weight", *_SCALES)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.one_of(("e4m3",), "fmt", default="e4m3")
        settings.one_of(("float", "ue8m0"), "scale_fmt", default="float")
        settings.refuse_extras()
        _block(settings, 1, 1)
        _divides(settings)
        self.overrides = Overrides(settings)

    def read(self, layer: Layer) -> Quantized:
        settings = self.settings.overridden(self.overrides.of(layer.name))
        codes = layer.array("weight", ("F8_E4M3",), (None, None))
        (n, k), (part, *others) = codes.shape, [name for name in _SCALES if name in layer.tensors] or _SCALES[:1]
        if others:
            layer.refuse(f"it has both {part} and {others[0]}, so its scale is ambiguous")
        block = _block(settings, n, k)
        scales = layer.by_block(part, FLOATS + EXPONENTS, (n, k), block)
        if _divides(settings):
            with np.errstate(all="ignore"):  # a result that is not finite is refused later
                scales = 1 / as_floats(scales).astype(np.float32)
        return Quantized("fp8_e4m3", (n, k), codes, ONE_A_BYTE, block[1], scales)
