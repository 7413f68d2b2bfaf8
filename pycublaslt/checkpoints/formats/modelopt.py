"""FP8 and NVFP4, as NVIDIA's Model Optimizer exports them."""

from ...quant.fields import Fields
from ..settings import Settings
from .fp8 import scaled_codes
from .reader import FLOATS, Quantized, Reader, StoredLayer

_ALGORITHMS = ("fp8", "nvfp4", "w4a16_nvfp4")
_GROUP = 16


def own_part(settings: Settings) -> Settings:
    """Returns the quantization settings, which hf_quant_config.json and its copies keep one level down."""
    nested = any(key.lower() == "quantization" and isinstance(value, dict) for key, value in settings.data.items())
    return settings.section("quantization") if nested and not settings.has("quant_algo") else settings


class ModelOpt(Reader):
    parts = ("weight", "weight_scale", "weight_scale_2", "pre_quant_scale")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        own = own_part(settings)
        self._is_fp8 = own.one_of(_ALGORITHMS, "quant_algo") == "fp8"
        if not self._is_fp8:
            own.one_of((_GROUP,), "group_size", default=_GROUP)

    def read(self, layer: StoredLayer) -> Quantized:
        unexpected = {"pre_quant_scale", "weight_scale_2"} if self._is_fp8 else {"pre_quant_scale"}
        if found := layer.tensors.keys() & unexpected:
            layer.refuse("belongs to another quant_algo than the config's, which is not supported", min(found))
        if self._is_fp8:
            return scaled_codes(layer, lambda n, k: (n, k))
        words = layer.array("weight", ("U8",), (None, None))
        shape = len(words), 2 * words.shape[1]
        scales = layer.by_block("weight_scale", ("F8_E4M3",), shape, (1, _GROUP))
        global_scale = float(layer.array("weight_scale_2", FLOATS, (), (1,)).item())
        return Quantized("fp4_e2m1", shape, words, Fields(4), _GROUP, scales, global_scale=global_scale)
