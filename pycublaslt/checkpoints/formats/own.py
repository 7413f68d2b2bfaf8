"""The checkpoints that `save_checkpoint` writes. docs/checkpoints.md has the format."""

from collections.abc import Collection

from ...quant import plain
from ...quant.host_codes import HostCodes
from ..settings import Settings
from ..shards import Stored
from .reader import Reader, StoredLayer

METHOD = "pycublaslt"
VERSION = 1
# Of the `weight` that a `state_dict` has beside a layer's codes. No layer has it, so any other loader raises.
GUARD_SHAPE = (1,)


class Own(Reader):
    parts = plain.NAMES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (version := settings.get(int, "format_version")) != VERSION:
            settings.refuse(f"format_version is {version}, and this release reads {VERSION}; upgrade pycublaslt")
        self.shards = settings.get(list, "shards", default=None)  # `save_pretrained` names and lists them its own way
        layers = settings.section("layers").sections()
        self.activations = {name: layer.get(str, "activation", default=None) for name, layer in layers.items()}
        self.is_published = settings.get(bool, "published_names", default=False)
        self.tied: dict[str, str] = self._names("tied")
        self.files: dict[str, str] = self._names("files")

    @classmethod
    def of_state_dict(cls, config: Settings, names: Collection[str]) -> "Own | None":
        """Returns a reader for a converted model's `state_dict` that was saved without settings, as diffusers does."""
        layers = [name.removesuffix(".codes") for name in names if name.endswith(".codes")]
        listed: dict[str, object] = {layer: {"activation": None} for layer in layers if f"{layer}.format" in names}
        return cls(Settings(config.path, {"format_version": VERSION, "layers": listed})) if listed else None

    def _names(self, key: str) -> dict[str, str]:
        table = self.settings.get(dict, key, default={})
        if not all(isinstance(value, str) for value in table.values()):
            self.settings.refuse(f"{key} must map names to text")
        return table

    def is_guard(self, part: str, stored: Stored) -> bool:
        return self.shards is None and (part, stored.shape) == ("weight", GUARD_SHAPE)

    def codes(self, layer: StoredLayer) -> HostCodes:
        return plain.codes_in({part: stored.array() for part, stored in layer.tensors.items()})
