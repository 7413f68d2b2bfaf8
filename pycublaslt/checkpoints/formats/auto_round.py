"""AutoRound's integer layers, which are packed as GPTQ's or AWQ's."""

import functools
from collections.abc import Callable

from ..settings import Settings
from .awq import Awq
from .gptq import Gptq
from .reader import Quantized, Reader, StoredLayer

# Each `packing_format`, as the layout that it means. In "gptq" the zero points are stored less one.
_LAYOUTS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_ROTATIONS = ("rotation_config", "spinquant_config")


class AutoRound(Reader):
    parts = Gptq.parts

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        key = "backend" if settings.has("backend") and not settings.has("packing_format") else "packing_format"
        self._layout = _LAYOUTS[settings.one_of(tuple(_LAYOUTS), key, default="auto")]
        if settings.has("dynamic"):
            settings.refuse("dynamic is set, which is not supported beside extra_config's own rules")
        self._extras = settings.section("extra_config").sections()
        self._packing(Settings(settings.path, {}))

    @functools.cached_property
    def _patterns(self) -> list[tuple[Callable[[str], bool], Settings]]:
        """A key of `extra_config` is a pattern unless it is a module's name."""
        others = ((key, extra) for key, extra in self._extras.items() if extra.data and key not in self.modules)
        return [(self.settings.matcher(key, anywhere=True), extra) for key, extra in others]

    def _packing(self, extra: Settings) -> Reader:
        """Returns the reader of a layer that has this entry in `extra_config`."""
        given = self.settings.overridden(extra)
        given.one_of(("int",), "data_type", default="int")
        for key in _ROTATIONS:
            if given.section(key).data:
                given.refuse(f"{key} needs the activations rotated, which is not supported")
        plain = {"bits": given.get(int, "bits"), "group_size": given.group_size("group_size") or -1}
        if self._layout == "awq":
            return Awq(Settings(given.path, plain))
        return Gptq(Settings(given.path, plain | {"sym": given.get(bool, "sym"), "format": self._layout}))

    def read(self, layer: StoredLayer) -> Quantized:
        matching = (extra for matches, extra in self._patterns if matches(layer.name))
        extra = self._extras.get(layer.name) or next(matching, Settings(self.settings.path, {}))
        return self._packing(extra).read(layer)
