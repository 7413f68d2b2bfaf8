"""The checkpoints that `save_checkpoint` writes. docs/checkpoints.md has the format."""

from ..quant import plain
from ..quant.weight import QuantizedWeight
from ..runtime.devices import Device
from .reader import Layer, Reader
from .settings import Settings

METHOD = "pycublaslt"
VERSION = 1


class Own(Reader):
    parts = plain.NAMES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (version := settings.get(int, "format_version")) != VERSION:
            settings.refuse(f"format_version is {version}, and this release reads {VERSION}; upgrade pycublaslt")
        self.shards = settings.get(list, "shards")
        layers = settings.section("layers").sections()
        self.activations = {name: layer.get(str, "activation", default=None) for name, layer in layers.items()}

    def weight(self, layer: Layer, device: Device, kind: str) -> QuantizedWeight:
        return plain.from_arrays({part: stored.array() for part, stored in layer.tensors.items()}, device, kind)
