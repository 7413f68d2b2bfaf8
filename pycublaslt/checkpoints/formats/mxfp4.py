"""MXFP4, and gpt-oss's checkpoints, in which only experts are quantized and each tensor holds a whole module's."""

from collections.abc import Mapping

import numpy as np

from ...quant.fields import Fields
from ...steps.host import Values
from ..settings import Settings
from ..shards import Stored
from .reader import EXPONENTS, FLOATS, Quantized, Reader, StoredLayer

MX_GROUP = 32
_MAGNITUDES = 0x77  # of the two codes in a byte
_USUAL_EXPONENT = 120
# For each projection, its tensors' stem, and its rows in them.
_PROJECTIONS = {
    "gate_proj": ("gate_up_proj", slice(0, None, 2)),
    "up_proj": ("gate_up_proj", slice(1, None, 2)),
    "down_proj": ("down_proj", slice(None)),
}


def _weight(words: Values, scales: Values) -> Quantized:
    """Returns the weight of these bytes [N, K / 2] and scales [N, K / 32]."""
    if scales.itemsize == 1:
        # A block of zeros may have the least exponent, which would keep the fastest kernels from the whole weight.
        scales = scales.view(np.uint8).copy()
        least = np.nonzero(scales == 0)
        blocks = words.reshape(*scales.shape, MX_GROUP // 2)[least]
        scales[least] = np.where((blocks & _MAGNITUDES).any(axis=1), 0, _USUAL_EXPONENT)
    return Quantized("fp4_e2m1", (len(words), 2 * words.shape[1]), words, Fields(4), MX_GROUP, scales)


def mxfp4_layer(layer: StoredLayer, part: str) -> Quantized:
    """Reads a layer whose `weight` has two codes in a byte, the even column in the low half. `part` has its scales."""
    words = layer.array("weight", ("U8", "I8"), (None, None)).view(np.uint8)
    if (k := 2 * words.shape[1]) % MX_GROUP:
        layer.refuse(f"has {k} columns, which are not whole groups of {MX_GROUP}", "weight")
    return _weight(words, layer.by_block(part, EXPONENTS + FLOATS, (len(words), k), (1, MX_GROUP)))


class Mxfp4(Reader):
    parts = ("blocks", "scales")

    def layers_in_stacks(self, modules: Mapping[str, Mapping[str, Stored]], config: Settings) -> dict[str, StoredLayer]:
        layers = {}
        for module, tensors in modules.items():
            if not any(part.endswith(("_proj_blocks", "_proj_scales")) for part in tensors):
                continue
            for projection, (stem, _) in _PROJECTIONS.items():
                if missing := [f"{stem}_{part}" for part in self.parts if f"{stem}_{part}" not in tensors]:
                    StoredLayer(module, tensors).refuse("is missing", missing[0])
                blocks, scales = (tensors[f"{stem}_{part}"] for part in self.parts)
                if len(blocks.shape) != 4 or not blocks.nbytes or scales.shape != blocks.shape[:3]:
                    StoredLayer(module, tensors).refuse(f"{stem} has blocks {blocks.shape} but scales {scales.shape}")
                for index in range(blocks.shape[0]):
                    name = f"{module}.{index}.{projection}"
                    layers[name] = StoredLayer(name, {"blocks": blocks.at(index), "scales": scales.at(index)})
        return layers

    def read(self, layer: StoredLayer) -> Quantized:
        blocks = layer.array("blocks", ("U8",), (None, None, MX_GROUP // 2))
        scales = layer.array("scales", EXPONENTS, blocks.shape[:2])
        _, rows = _PROJECTIONS[layer.name.rpartition(".")[2]]
        if rows.step and len(blocks) % 2:
            layer.refuse(f"its gate and up projection alternate, but it has {len(blocks)} rows")
        blocks = np.ascontiguousarray(blocks[rows])
        return _weight(blocks.reshape(len(blocks), -1), scales[rows])
