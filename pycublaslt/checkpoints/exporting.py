"""Saves a checkpoint in the compressed-tensors format, for other programs to read."""

import json
import re
import warnings
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from ..calls.operands import Array
from ..errors import CheckpointError, UnsupportedError
from ..layers.linear import Linear
from ..progress import progress
from ..quant.transfers import to_host
from ..quant.weight import QuantizedWeight
from ..steps.host import Values
from . import companions, folders
from .draft import Draft, exclusively, layer_arrays
from .formats.compressed_tensors_writer import written
from .orientation import is_conv1d
from .selection import EXPERT_LAYER

METHOD = "compressed-tensors"
_INDEX = "model.safetensors.index.json"


def refusal(name: str, cause: object) -> UnsupportedError:
    return UnsupportedError(f"the layer {name!r} cannot be saved as {METHOD}: {cause}")


def conv1d_refusal(name: str) -> UnsupportedError:
    return refusal(name, "its readers take no Conv1D layers, such as GPT-2's; save it in our own format")


def _is_expert(name: str) -> bool:
    return bool((match := EXPERT_LAYER.fullmatch(name)) and match[1].endswith("experts"))


class _Export:
    """Takes the layers one at a time, and gathers those with equal settings into the config's groups."""

    def __init__(self, draft: Draft, config: Mapping[str, Any], module_names: Mapping[str, str | None]) -> None:
        self._draft, self._config, self._module_names = draft, config, module_names
        self._groups: dict[str, dict[str, Any]] = {}
        self._dense: list[str] = []
        self._experts: dict[str, Any] | None = None  # their group

    def _names(self, name: str) -> list[str]:
        """transformers looks a layer up by its module's name, which can differ from that of its tensors."""
        return list(dict.fromkeys([name, self._module_names.get(name) or name]))

    def _weight_tensors(self, name: str, weight: QuantizedWeight) -> dict[str, Values]:
        try:
            stored = written(weight)
        except UnsupportedError as error:
            raise refusal(name, error) from None
        group = {"format": stored.format, "weights": stored.scheme}
        if _is_expert(name):
            self._add_expert(name, group)
        else:
            self._groups.setdefault(json.dumps(group), group | {"targets": []})["targets"] += self._names(name)
        return stored.tensors

    def _add_expert(self, name: str, group: dict[str, Any]) -> None:
        """transformers reads all experts by one group: the first that has a pattern with "experts" in it."""
        if self._experts is None:
            self._experts = self._groups["experts"] = group | {"targets": []}
            if not group["weights"]["symmetric"] or group["weights"]["strategy"] == "tensor_group":
                warnings.warn("transformers cannot read experts with zero points, or in NVFP4", stacklevel=2)
        if self._experts | group != self._experts:
            raise refusal(name, "its readers take one scheme for all experts, and an earlier one has another")
        if (target := rf"re:{re.escape(name.rsplit('.', 2)[0])}\.\d+\.\w+$") not in self._experts["targets"]:
            self._experts["targets"].append(target)

    def add(self, name: str, layer: Linear) -> None:
        self._draft.add(layer_arrays(name, layer, lambda weight: self._weight_tensors(name, weight)))
        if layer.activation:
            raise refusal(name, f"it cannot say that a layer ends in {layer.activation}")
        if is_conv1d(name, self._config):
            raise conv1d_refusal(name)
        if not layer._is_quantized:
            self._dense += self._names(name)
        elif self._module_names.get(name, name) is None:
            raise refusal(name, "its module is no linear layer, so it must stay dense; skip it")
        elif name.rpartition(".")[2] == "lm_head" and self._config.get("tie_word_embeddings"):
            raise refusal(name, "the config ties it to the embeddings, so it must stay dense; skip it")

    def settings(self) -> dict[str, Any]:
        if not self._groups:
            raise UnsupportedError(f"no layer is quantized, so there is nothing to save as {METHOD}")
        formats = {group["format"] for group in self._groups.values()}
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(self._groups.values())},
            "ignore": self._dense,
        }


def check_ties(tied: Mapping[str, str], known: Container[str] = ()) -> None:
    """A tied tensor is stored once, so its reader must know of the tie. `known` are the names in such ties."""
    for name, stored in tied.items():
        if name not in known or stored not in known:
            raise UnsupportedError(f"{name} is tied to {stored}, which {METHOD} cannot say; give it a copy of its own")


def export(
    folder: Path,
    layers: Mapping[str, Linear],
    tensors: Mapping[str, Array],
    config: Mapping[str, Any],
    files: Mapping[str, companions.Content],
    notes: Mapping[str, Any],
) -> None:
    """Into a new or empty folder, which a failure leaves so. config.json comes after the weights and their index.

    `notes` are those of `Contents`, and may add "module_names", by the names of the layers.
    """
    if not config.get("tie_word_embeddings"):
        check_ties(notes.get("tied", {}))
    with exclusively(folder):
        if any(folder.iterdir()):
            raise CheckpointError(f"{folder}: it is not empty, and a {METHOD} save replaces nothing; choose another")
        draft = Draft(folder)
        try:
            exported = _Export(draft, config, notes.get("module_names", {}))
            for name, layer in progress(layers.items(), "saving", "layers"):
                exported.add(name, layer)
            settings = exported.settings()
            for name, array in tensors.items():
                draft.add({name: to_host(name, array)})
            draft.close_shard()
            with draft.new_file("index.draft") as file:
                index = {"metadata": {"total_size": draft.total_bytes}, "weight_map": draft.shard_of}
                file.write(json.dumps(index, indent=1).encode() + b"\n")
            Path(file.name).replace(folder / _INDEX)
            for name, content in files.items():
                draft.add_companion(name, content)
            draft.commit({**config, folders.SETTINGS_KEYS[0]: settings})
        except BaseException:
            if not (folder / "config.json").exists():
                for path in [*folder.glob(f"{draft.prefix}-*"), *folder.glob(_INDEX)]:
                    path.unlink()
            raise
    if notes.get("published_names") and (unknown := layers.keys() - notes.get("module_names", {}).keys()):
        warnings.warn(
            f"it was not checked that transformers knows {min(unknown)} and {len(unknown) - 1} other layers by these "
            "names. If it reports missing weights, those are random; use pycublaslt.torch.save_model instead",
            stacklevel=4,
        )
