"""compressed-tensors, as llm-compressor writes it: packed and plain integers, FP8, NVFP4 and MXFP4."""

from collections.abc import Callable

import numpy as np

from ..ops.host import Values
from ..quant.fields import Fields
from ..runtime.views import ceil_div
from .reader import EXPONENTS, FLOATS, Layer, Quantized, Reader, groups_of
from .settings import Settings

_FORMATS = (
    *(f"{name}-quantized" for name in ("pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack")),
    "mixed-precision",
    "dense",
)
_ANY_ZEROS = ("F8_E4M3", "I8", "U8", *FLOATS)


def _block(scheme: Settings, n: int, k: int) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    implied = "tensor" if not scheme.has("group_size") else "group"
    strategy = scheme.one_of(("tensor", "channel", "group", "tensor_group", "block"), "strategy", default=implied)
    if strategy == "block":
        return scheme.block("block_structure")
    if strategy == "tensor":
        return n, k
    return 1, k if strategy == "channel" else scheme.group_size("group_size") or k


def _zero_points(layer: Layer, bits: int, shape: tuple[int, int], block: tuple[int, int]) -> Values:
    """Unsigned, as the codes are."""
    part, (n, k) = "weight_zero_point", shape
    if part in layer.tensors and layer.tensors[part].dtype == "I32":
        words = layer.array(part, ("I32",), (ceil_div(n * bits, 32), groups_of(k, block[1])))
        return Fields(bits, axis=0).unpack(words, n)
    return layer.by_block(part, ("I8",), shape, block).astype(np.int16) + (1 << bits - 1)


def _stored_codes(layer: Layer, scheme: Settings) -> tuple[str, tuple[int, int], Values, Fields]:
    kind, bits = scheme.one_of(("int", "float"), "type", default="int"), scheme.one_of((8, 4), "num_bits", default=8)
    if (kind, bits) == ("float", 4):
        words = layer.array("weight_packed", ("U8",), (None, None))
        return "fp4_e2m1", (len(words), 2 * words.shape[1]), words, Fields(4)
    if kind == "int" and "weight_packed" in layer.tensors:
        n, k = layer.array("weight_shape", ("I64", "I32"), (2,)).tolist()
        return f"int{bits}", (n, k), layer.array("weight_packed", ("I32",), (n, ceil_div(k * bits, 32))), Fields(bits)
    words = layer.array("weight", ("I8",) if kind == "int" else ("F8_E4M3",), (None, None))
    code, fields = ("int8", Fields(flip=0x80)) if kind == "int" else ("fp8_e4m3", Fields())
    return code, (len(words), words.shape[1]), words, fields


class CompressedTensors(Reader):
    parts = (
        "weight",
        *(f"weight_{name}" for name in ("packed", "shape", "scale", "zero_point", "g_idx", "global_scale")),
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        groups = list(settings.section("config_groups").sections().values())
        for each in (settings, *groups):
            each.one_of(_FORMATS, "format", default="dense")
        if (sparsity := settings.section("sparsity_config").get(str, "format", default="dense")) != "dense":
            settings.refuse(f"sparsity_config stores the weights as {sparsity!r}, which is not supported")
        if settings.section("transform_config").data:
            settings.refuse("transform_config may need the activations rotated, which is not supported")
        self.by_name: dict[str, Settings] = {}
        self.by_pattern: list[tuple[Callable[[str], bool], Settings]] = []
        for group in (group for group in groups if group.has("weights")):
            scheme = group.section("weights")
            for target in group.get(list, "targets"):
                if not isinstance(target, str):
                    settings.refuse(f"targets holds {repr(target)[:80]}; it must hold names and patterns")
                if target.startswith("re:"):
                    self.by_pattern.append((settings.matcher(target[3:]), scheme))
                else:
                    self.by_name.setdefault(target, scheme)
        # A class is not stored with its tensors. Any other than Linear is the last resort.
        classes = [name for name in self.by_name if name.lower() == "linear"]
        classes += [name for name in self.by_name if name[:1].isupper() and "." not in name]
        self.by_class = self.by_name[classes[0]] if classes else None

    def _scheme(self, layer: Layer) -> Settings:
        """A layer's name beats a pattern, which beats a class."""
        matching = (scheme for matches, scheme in self.by_pattern if matches(layer.name))
        scheme = self.by_name.get(layer.name) or next(matching, self.by_class)
        return scheme or layer.refuse(f"it is quantized, but no group of {self.settings.path.name} targets it")

    def read(self, layer: Layer) -> Quantized:
        scheme = self._scheme(layer)
        code, shape, words, fields = _stored_codes(layer, scheme)
        block, zeros, group_index, global_scale = _block(scheme, *shape), None, None, None
        scales = layer.by_block("weight_scale", FLOATS + ("F8_E4M3", *EXPONENTS) * (code == "fp4_e2m1"), shape, block)
        if "weight_zero_point" in layer.tensors or not scheme.get(bool, "symmetric", default=True):
            if code.startswith("int"):
                zeros = _zero_points(layer, fields.bits, shape, block)
            elif layer.by_block("weight_zero_point", _ANY_ZEROS, shape, block).astype(np.float32).any():
                layer.refuse("is not zero, which float codes do not support", "weight_zero_point")
        reorders = str(scheme.data.get("actorder")).lower() in ("group", "dynamic", "true")
        if "weight_g_idx" in layer.tensors or (reorders and block[1] < shape[1]):
            group_index = layer.array("weight_g_idx", ("I32", "I64"), (shape[1],))
            group_index = None if (group_index == -1).any() else group_index
        if "weight_global_scale" in layer.tensors or scheme.get(str, "strategy", default="") == "tensor_group":
            divisor = float(layer.array("weight_global_scale", FLOATS, (1,), ()).item())
            global_scale = 1 / divisor if divisor else np.inf
        return Quantized(code, shape, words, fields, block[1], scales, zeros, group_index, global_scale)
