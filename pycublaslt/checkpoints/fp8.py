"""FP8 with a scale for each block or for the whole weight, as transformers and DeepSeek write it."""

from ..quant.fields import ONE_A_BYTE
from .reader import EXPONENTS, FLOATS, Layer, Quantized, Reader
from .settings import Settings

_SCALES = ("weight_scale_inv", "weight_scale", "scale")  # each multiplies


class Fp8(Reader):
    parts = ("weight", *_SCALES)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.one_of(("e4m3",), "fmt", default="e4m3")
        settings.one_of(("float", "ue8m0"), "scale_fmt", default="float")
        self.block = settings.block("weight_block_size") if settings.has("weight_block_size") else None

    def read(self, layer: Layer) -> Quantized:
        codes = layer.array("weight", ("F8_E4M3",), (None, None))
        (n, k), (part, *others) = codes.shape, [name for name in _SCALES if name in layer.tensors] or _SCALES[:1]
        if others:
            layer.refuse(f"it has both {part} and {others[0]}, so its scale is ambiguous")
        block = self.block or (n, k)
        return Quantized(
            "fp8_e4m3", (n, k), codes, ONE_A_BYTE, block[1], layer.by_block(part, FLOATS + EXPONENTS, (n, k), block)
        )
