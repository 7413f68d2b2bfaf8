"""FP8 and FP4, as NVIDIA's Model Optimizer exports them."""

from ...quant.fields import Fields
from ..settings import Settings
from .fp8 import scaled_codes
from .mxfp4 import MX_GROUP, mxfp4_layer
from .reader import FLOATS, Quantized, Reader, StoredLayer

_MIXED = "mixed_precision"
_NVFP4 = {"nvfp4": (16,), "w4a16_nvfp4": (16,), "w4a8_nvfp4_fp8": (32, 16)}
_MXFP4 = ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8")
# The values that each algorithm's `group_size` may have, the usual one first.
_GROUPS: dict[str, tuple[int, ...]] = {
    "fp8": (),
    "fp8_per_channel_per_token": (),
    "fp8_pb_wo": (128, 64, 32, 16),
    **dict.fromkeys(("mxfp8", *_MXFP4), (MX_GROUP,)),
    **_NVFP4,
}


def own_part(settings: Settings) -> Settings:
    """Returns the quantization settings, which hf_quant_config.json and its copies keep one level down."""
    nested = any(key.lower() == "quantization" and isinstance(value, dict) for key, value in settings.data.items())
    return settings.section("quantization") if nested and not settings.has("quant_algo") else settings


def _algorithm(settings: Settings) -> tuple[str, int]:
    """Returns the name of the algorithm, and its group size, which is 0 if it has none."""
    name = settings.one_of(tuple(_GROUPS), "quant_algo")
    sizes = _GROUPS[name]
    return name, settings.one_of(sizes, "group_size", default=sizes[0]) if sizes else 0


def _with_plain_blocks(layer: StoredLayer) -> StoredLayer:
    """Drops the axes of size 1 that stand for the rows and the columns within a block, in a tensor of scales."""
    scales = layer.tensors.get("weight_scale")
    if scales is None or scales.shape[1::2] != (1, 1) or len(scales.shape) != 4:
        return layer
    return layer._replace(tensors={**layer.tensors, "weight_scale": scales._replace(shape=scales.shape[::2])})


def _nvfp4_layer(layer: StoredLayer, group: int) -> Quantized:
    words = layer.array("weight", ("U8",), (None, None))
    shape = len(words), 2 * words.shape[1]
    scales = layer.by_block("weight_scale", ("F8_E4M3",), shape, (1, group))
    global_scale = float(layer.array("weight_scale_2", FLOATS, (), (1,), (1, 1)).item())
    return Quantized("fp4_e2m1", shape, words, Fields(4), group, scales, global_scale=global_scale)


class ModelOpt(Reader):
    parts = ("weight", "weight_scale", "weight_scale_2", "pre_quant_scale")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        own = own_part(settings)
        self._by_module: dict[str, tuple[str, int]] = {}  # "" is the whole model. It is empty if no weight is quantized
        if own.has("quant_algo"):
            is_mixed = own.one_of((*_GROUPS, _MIXED), "quant_algo") == _MIXED
            modules = own.section("quantized_layers").sections() if is_mixed else {"": own}
            self._by_module = {name: _algorithm(each) for name, each in modules.items()}

    def _algorithm_of(self, layer: StoredLayer) -> tuple[str, int]:
        """Returns the algorithm of the layer or of the nearest module around it, since experts are listed as one."""
        name = layer.name
        while name and name not in self._by_module:
            name = name.rpartition(".")[0]
        if name not in self._by_module:
            layer.refuse(f"it is quantized, but {self.settings.path.name} gives it no quant_algo")
        return self._by_module[name]

    def read(self, layer: StoredLayer) -> Quantized:
        algorithm, group = self._algorithm_of(layer)
        unexpected = {"pre_quant_scale"} if algorithm in _NVFP4 else {"pre_quant_scale", "weight_scale_2"}
        if found := layer.tensors.keys() & unexpected:
            layer.refuse("belongs to another quant_algo than the config's, which is not supported", min(found))
        if algorithm in _MXFP4:
            return mxfp4_layer(layer, "weight_scale")
        if algorithm in _NVFP4:
            return _nvfp4_layer(layer, group)
        if algorithm == "fp8_pb_wo":
            return scaled_codes(_with_plain_blocks(layer), lambda n, k: (group, group))
        return scaled_codes(layer, lambda n, k: (n if algorithm == "fp8" else 1, group or k))
