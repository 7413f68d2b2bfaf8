"""compressed-tensors, as llm-compressor writes it: packed and plain integers, FP8, MXFP8, NVFP4 and MXFP4."""

from collections.abc import Callable, Mapping

import numpy as np

from ...policies import CODES
from ...quant.fields import ONE_A_BYTE, Fields
from ...steps.host import Values
from ...views import ceil_div
from ..settings import Settings
from ..shards import Stored
from .reader import EXPONENTS, FLOATS, WIDE, Quantized, Reader, StoredLayer, as_floats, groups_of, is_table

_FORMATS = (
    *(f"{name}-quantized" for name in ("pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
    "dense",
)
_NARROW_SCALES = {"fp4_e2m1": ("F8_E4M3", *EXPONENTS), "fp8_e4m3": EXPONENTS}
_ANY_ZEROS = ("F8_E4M3", "I8", "U8", *FLOATS)


def _block(scheme: Settings, n: int, k: int) -> tuple[int, int]:
    """Returns the rows and columns that share a scale."""
    implied = "group" if scheme.has("group_size") else "tensor"
    strategy = scheme.one_of(("tensor", "channel", "group", "tensor_group", "block"), "strategy", default=implied)
    if strategy == "block":
        return scheme.block("block_structure")
    if strategy == "tensor":
        return n, k
    return 1, k if strategy == "channel" else scheme.group_size("group_size") or k


def _zero_points(layer: StoredLayer, bits: int, shape: tuple[int, int], block: tuple[int, int]) -> Values:
    """Returns the zero points, unsigned like the codes."""
    part, (n, k) = "weight_zero_point", shape
    if part in layer.tensors and layer.tensors[part].dtype == "I32":
        words = layer.array(part, ("I32",), (ceil_div(n * bits, 32), groups_of(k, block[1])))
        return Fields(bits, axis=0).unpack(words, n)
    return layer.by_block(part, ("I8",), shape, block).astype(np.int16) + (1 << bits - 1)


def _stored_codes(layer: StoredLayer, scheme: Settings) -> tuple[str, tuple[int, int], Values, Fields]:
    kind, bits = scheme.one_of(("int", "float"), "type", default="int"), scheme.one_of((8, 4), "num_bits", default=8)
    if "weight" in layer.tensors and layer.tensors["weight"].dtype in WIDE:  # still to be rounded
        code = f"int{bits}" if kind == "int" else "fp8_e4m3" if bits == 8 else "fp4_e2m1"
        values = layer.array("weight", WIDE, (None, None))
        return code, (len(values), values.shape[1]), values, Fields(bits)
    if (kind, bits) == ("float", 4):
        words = layer.array("weight_packed", ("U8",), (None, None))
        return "fp4_e2m1", (len(words), 2 * words.shape[1]), words, Fields(4)
    if kind == "int" and "weight_packed" in layer.tensors:
        n, k = layer.array("weight_shape", ("I64", "I32"), (2,)).tolist()
        return f"int{bits}", (n, k), layer.array("weight_packed", ("I32",), (n, ceil_div(k * bits, 32))), Fields(bits)
    words = layer.array("weight", ("I8",) if kind == "int" else ("F8_E4M3",), (None, None))
    code, fields = ("int8", Fields(flip=0x80)) if kind == "int" else ("fp8_e4m3", Fields())
    return code, (len(words), words.shape[1]), words, fields


def _rounded(layer: Quantized) -> Quantized:
    """Quantizes a weight that is stored as floats, with the roundings that compressed-tensors makes on each call."""
    code, weight, k = CODES[layer.code], layer.words, layer.shape[1]
    groups = np.arange(k) // (layer.group_size or k) if layer.group_index is None else layer.group_index
    groups = np.clip(groups, 0, layer.scales.shape[1] - 1)  # a wrong index is refused later
    divisors = as_floats(layer.scales).astype(np.float32)[:, groups] * np.float32(layer.global_scale or 1)
    with np.errstate(all="ignore"):
        steps = np.where(divisors == 0, 0, weight.astype(np.float32) / divisors).astype(np.float32)
    if layer.scales.dtype == weight.dtype and layer.global_scale is None:
        steps = steps.astype(weight.dtype).astype(np.float32)
    if code.zero is None:
        codes = np.clip(steps, -code.largest, code.largest).astype(code.float_type).view(np.uint8)
    else:
        if layer.zeros is not None:
            signed = layer.zeros[:, groups].astype(np.float32) - code.zero
            steps = (steps + signed).astype(weight.dtype).astype(np.float32)
        codes = (np.clip(np.rint(steps), -code.zero, code.zero - 1) + code.zero).astype(np.uint8)
    return layer._replace(words=codes, fields=ONE_A_BYTE)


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
        self._is_compressed = settings.get(str, "quantization_status", default="") in ("compressed", "decompressed")
        self._schemes: dict[str, Settings] = {}  # by target; of two groups with the same one, the last counts
        for group in (group for group in groups if group.has("weights")):
            for target in group.get(list, "targets"):
                if not isinstance(target, str):
                    settings.refuse(f"targets holds {repr(target)[:80]}; it must hold names and patterns")
                self._schemes[target] = group.section("weights")
        patterns = sorted(target for target in self._schemes if target.startswith("re:"))
        self._matchers: dict[str, Callable[[str], bool]] = {each: settings.matcher(each[3:]) for each in patterns}

    def _class_targets(self, name: str) -> list[str]:
        """Returns the classes that a layer may have.

        A file does not store them, so without a model they are guessed, the likeliest first.
        """
        named = sorted(target for target in self._schemes if target[:1].isupper() and "." not in target)
        if known := [target for target in named if target in self.classes.get(name, ())]:
            return known
        likeliest = "embedding" if is_table(name) else "linear"
        named += [target for target in self._schemes if target.lower() == "linear"]
        return sorted(named, key=lambda target: (target.lower() != likeliest, likeliest not in target.lower()))

    def _scheme(self, layer: StoredLayer) -> Settings:
        """Returns a layer's scheme.

        Its name takes precedence over a pattern, and that over a class. Patterns are tried in the order of their text.
        """
        targets = [layer.name] if layer.name in self._schemes else []
        targets = targets or [pattern for pattern, matches in self._matchers.items() if matches(layer.name)]
        for target in targets or self._class_targets(layer.name):
            return self._schemes[target]
        layer.refuse(f"it is quantized, but no group of {self.settings.path.name} targets it")

    def rounds_on_load(self, tensors: Mapping[str, Stored]) -> bool:
        is_plain = "weight" in tensors and tensors["weight"].dtype in WIDE and len(tensors["weight"].shape) == 2
        return is_plain and "weight_scale" in tensors and not self._is_compressed

    def read(self, layer: StoredLayer) -> Quantized:
        scheme = self._scheme(layer)
        code, shape, words, fields = _stored_codes(layer, scheme)
        block, zeros, group_index, global_scale = _block(scheme, *shape), None, None, None
        scales = layer.by_block("weight_scale", FLOATS + _NARROW_SCALES.get(code, ()), shape, block)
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
        found = Quantized(code, shape, words, fields, block[1], scales, zeros, group_index, global_scale)
        if not self.rounds_on_load(layer.tensors):
            return found
        if not np.isfinite(words.astype(np.float32)).all():
            layer.refuse("is not finite", "weight")
        return _rounded(found)
