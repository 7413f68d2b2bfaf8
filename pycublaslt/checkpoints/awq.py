"""AWQ in its GEMM layout, as AutoAWQ writes it."""

from ..quant.fields import Fields
from .reader import FLOATS, Layer, Quantized, Reader, groups_of
from .settings import Settings

_FIELDS = Fields(bits=4, axis=0, order=(0, 4, 1, 5, 2, 6, 3, 7))


class Awq(Reader):
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.one_of((4,), "bits", "w_bit", default=4)
        settings.one_of(("gemm",), "version", "format", default="gemm")
        settings.one_of((True,), "zero_point", default=True)
        if settings.get(str, "backend", default="") in ("llm-awq", "llm_awq"):
            settings.refuse("backend is 'llm-awq', whose layout is not supported; use a checkpoint from AutoAWQ")
        self.group_size = settings.group_size("group_size", "q_group_size", default=128)

    def read(self, layer: Layer) -> Quantized:
        words = layer.array("qweight", ("I32",), (None, None))
        k, n = len(words), 8 * words.shape[1]
        groups = groups_of(k, self.group_size)
        zeros = _FIELDS.unpack(layer.array("qzeros", ("I32",), (groups, n // 8)).T, n)
        return Quantized(
            "int4", (n, k), words.T, _FIELDS, self.group_size, layer.array("scales", FLOATS, (groups, n)).T, zeros
        )
