"""GPTQ, as auto-gptq and GPTQModel write it."""

import numpy as np

from ...quant.fields import Fields
from ...views import ceil_div
from ..settings import Settings
from .reader import FLOATS, Overrides, Quantized, Reader, StoredLayer, groups_of

_BITS, _GROUP_SIZE = ("bits", "w_bit", "wbits"), ("group_size", "q_group_size", "groupsize")
_WIDTHS = (4, 8, 2)


class Gptq(Reader):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.bits, self.group_size = settings.one_of(_WIDTHS, *_BITS), settings.group_size(*_GROUP_SIZE, default=128)
        self.version = settings.one_of(("gptq", "gptq_v2"), "checkpoint_format", "format", default="gptq")
        settings.one_of((False,), "is_marlin_format", default=False)
        settings.one_of(("int32", "torch.int32"), "pack_dtype", default="int32")
        settings.refuse_extras()
        self.overrides = Overrides(settings)

    def _setting(self, own: Settings, flag: str, default: bool = False) -> bool:
        return own.get(bool, flag, default=self.settings.get(bool, flag, default=default))

    def read(self, layer: StoredLayer) -> Quantized:
        own = self.overrides.of(layer.name)
        bits = own.one_of(_WIDTHS, *_BITS, default=self.bits)
        group_size = own.group_size(*_GROUP_SIZE, default=self.group_size or -1)
        words, per_word = layer.array("qweight", ("I32",), (None, None)), 32 // bits
        k, n, group_index = len(words) * per_word, words.shape[1], None
        if "g_idx" in layer.tensors:  # it alone tells of a last word that is not full
            group_index = layer.array("g_idx", ("I32", "I64"), *((k - spare,) for spare in range(per_word)))
            k = len(group_index)
        elif group_size and self._setting(own, "desc_act") and not self._setting(own, "static_groups"):
            layer.refuse("is missing, although the config has desc_act", "g_idx")
        groups = groups_of(k, group_size)
        stored = layer.array("qzeros", ("I32",), (groups, ceil_div(n, per_word))).view(np.uint32)
        zeros = Fields(bits).unpack(stored, n).T
        middle = 1 << bits - 1
        if self._setting(own, "sym", default=True) and ((zeros == middle).all() or (zeros == middle - 1).all()):
            zeros = np.full_like(zeros, middle)  # files are found with either version's zeros under either label
        elif self._setting(own, "sym"):
            layer.refuse("is not symmetric, although the config has sym", "qzeros")
        elif self.version == "gptq":  # one less in each field, subtracted from the whole word, so that a 0 borrows
            zeros = Fields(bits).unpack(stored + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), n).T
        scales = layer.array("scales", FLOATS, (groups, n)).T
        return Quantized(
            "int8" if bits == 8 else "int4", (n, k), words.T, Fields(bits), group_size, scales, zeros, group_index
        )
