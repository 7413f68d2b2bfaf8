"""AWQ in its GEMM layout, as AutoAWQ and GPTQModel write it."""

from ...quant.fields import Fields
from ..settings import Settings
from .reader import FLOATS, Overrides, Quantized, Reader, StoredLayer, groups_of

_FIELDS = Fields(bits=4, axis=0, order=(0, 4, 1, 5, 2, 6, 3, 7))


class Awq(Reader):
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.one_of((4,), "bits", "w_bit", default=4)
        settings.one_of(("gemm",), "version", "format", default="gemm")
        settings.refuse_extras()
        self.has_zeros = settings.get(bool, "zero_point", default=True)
        if settings.get(str, "backend", default="") in ("llm-awq", "llm_awq"):
            settings.refuse("backend is 'llm-awq', whose weight_format is not supported; use a checkpoint from AutoAWQ")
        self.group_size = settings.group_size("group_size", "q_group_size", default=128)
        self.overrides = Overrides(settings)

    def read(self, layer: StoredLayer) -> Quantized:
        words = layer.array("qweight", ("I32",), (None, None))
        k, n = len(words), 8 * words.shape[1]
        own = self.overrides.of(layer.name)
        own.one_of((4,), "bits", "w_bit", default=4)
        group_size = own.group_size("group_size", "q_group_size", default=self.group_size or -1)
        groups, zeros = groups_of(k, group_size), None
        if self.has_zeros or "qzeros" in layer.tensors:
            zeros = _FIELDS.unpack(layer.array("qzeros", ("I32",), (groups, n // 8)).T, n)
            if not self.has_zeros and own.get(bool, "sym", default=True) and (zeros != 8).any():
                layer.refuse("is not symmetric, although the config's zero_point is false", "qzeros")
        scales = layer.array("scales", FLOATS, (groups, n)).T
        return Quantized("int4", (n, k), words.T, _FIELDS, group_size, scales, zeros)
