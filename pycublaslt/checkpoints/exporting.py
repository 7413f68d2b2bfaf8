"""Saves a checkpoint in the compressed-tensors format, for other programs to read."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..calls.operands import Array
from ..errors import CheckpointError, UnsupportedError
from ..layers.linear import Linear
from ..precision import Precision
from ..progress import progress
from ..quant.transfers import to_host
from ..quant.weight import QuantizedWeight
from . import companions, folders
from .draft import Draft, exclusively, layer_arrays
from .formats.compressed_tensors_writer import BLOCK, Written, with_fp8_activations, with_one_global_scale, written
from .orientation import is_conv1d
from .selection import ACTIVATION_SCALE, EXPERT_LAYER
from .settings import Settings

METHOD = "compressed-tensors"
_INDEX = "model.safetensors.index.json"
# The layers of one module that vLLM runs as one, with the first one's scheme and a single global scale.
_RUN_AS_ONE = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


class Loading(NamedTuple):
    """Describes how transformers loads an export."""

    module_names: Mapping[str, str] = {}  # by the layers' stored names. It looks a layer's scheme up by its module's
    must_dequantize: bool = False  # the model reads its layers' weights before their first call decompresses them


# Takes the model's config, whether each layer is quantized, and the other tensors' names. It raises if the export
# would not load as the same model.
Inspector: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, bool], Collection[str]], Loading]


def settings_of(config: Mapping[str, Any]) -> Settings:
    return Settings(Path("config.json"), dict(config))


def refusal(name: str, cause: object) -> UnsupportedError:
    return UnsupportedError(f"the layer {name!r} cannot be saved as {METHOD}: {cause}")


def conv1d_refusal(name: str) -> UnsupportedError:
    return refusal(name, "its readers take no Conv1D layers, such as GPT-2's; save it in pycublaslt's format")


def _is_expert(name: str) -> bool:
    return bool((match := EXPERT_LAYER.fullmatch(name)) and match[1].endswith("experts"))


def _siblings(names: Iterable[str]) -> list[list[str]]:
    """Returns the layers in groups that vLLM runs as one layer."""
    groups: dict[object, list[str]] = {}
    for name in names:
        parent, _, own = name.rpartition(".")
        groups.setdefault((parent, next((each for each in _RUN_AS_ONE if own in each), own)), []).append(name)
    return list(groups.values())


def _group_of(weight: Written | None) -> dict[str, Any] | None:
    if weight is None:
        return None
    activations = {"input_activations": weight.activations} if weight.activations else {}
    return {"format": weight.format, "weights": weight.scheme, **activations}


def _unread_by_transformers(experts: Mapping[str, Any]) -> str | None:
    """Names the feature of the experts' scheme that transformers lacks, if there is one."""
    if (experts["type"], experts["num_bits"]) == ("float", 8) and experts["strategy"] != "channel":
        return "FP8 in blocks or groups"
    return None if experts["symmetric"] else "zero points"


def _check_blocks(name: str, weight: Written) -> None:
    """Raises if a block would hold rows of two layers, once vLLM has joined them."""
    own = name.rpartition(".")[2]
    is_followed = any(own in each[:-1] for each in _RUN_AS_ONE) or (_is_expert(name) and own == "up_proj")
    if weight.scheme["strategy"] == "block" and is_followed and (n := len(weight.tensors["weight"])) % BLOCK:
        raise refusal(name, f"vLLM needs whole blocks of {BLOCK} rows in it, and it has {n} rows; use PerChannelFp8")


def _written(name: str, layer: Linear) -> Written | None:
    if not isinstance(layer.weight, QuantizedWeight):
        return None
    try:
        weight = written(layer.weight.T if layer._stored_k_first else layer.weight)
    except UnsupportedError as error:
        raise refusal(name, error) from None
    # vLLM runs FP8 experts in no other way.
    narrows = _is_expert(name) or layer._operation.request.precision is Precision.FP8
    return with_fp8_activations(weight) if narrows else weight


def _made_alike(names: list[str], weights: list[Written | None]) -> list[Written | None]:
    """Returns the weights of layers that vLLM runs as one, with a common global scale. A dense one is None."""
    for name, weight in zip(names, weights):
        if _group_of(weight) != _group_of(weights[0]):
            cause = f"vLLM runs it as one layer with {names[0]}, so give both one policy and precision, or skip both"
            raise refusal(name, cause)
    quantized = [weight for weight in weights if weight and "weight_global_scale" in weight.tensors]
    if len(quantized) < 2:
        return weights
    if (rescaled := with_one_global_scale(quantized)) is None:
        cause = f"vLLM gives it one global scale with {', '.join(names[1:])}, and their E4M3 scales cannot be rescaled"
        raise refusal(names[0], f"{cause} to that exactly")
    return [*rescaled]


class _Export:
    """Takes the layers a few at a time, and gathers those with equal settings into the config's groups."""

    def __init__(self, draft: Draft, config: Mapping[str, Any]) -> None:
        self._draft, self._config = draft, config
        self.groups: dict[str, dict[str, Any] | None] = {}  # each layer's settings, or None for a dense one

    def add(self, layers: Mapping[str, Linear]) -> None:
        """Adds layers that vLLM runs as one."""
        weights = []
        for name, layer in layers.items():
            self._draft.add(layer_arrays(name, layer, lambda _: {}))  # the bias, and a dense weight
            self._check(name, layer)
            weights.append(_written(name, layer))
        for name, weight in zip(layers, _made_alike(list(layers), weights)):
            self.groups[name] = _group_of(weight)
            if weight:
                _check_blocks(name, weight)
                self._draft.add({f"{name}.{part}".lstrip("."): each for part, each in weight.tensors.items()})

    def _check(self, name: str, layer: Linear) -> None:
        if layer.activation:
            raise refusal(name, f"it cannot say that a layer ends in {layer.activation}")
        if _is_expert(name) and name.endswith(".gate_up_proj"):
            raise refusal(
                name, "its readers need an expert's gate and up projection apart; load the model and use save_model"
            )
        if is_conv1d(name, self._config):
            raise conv1d_refusal(name)
        if layer._is_quantized and name.rpartition(".")[2] == "lm_head" and self._config.get("tie_word_embeddings"):
            raise refusal(name, "the config ties it to the embeddings, so it must stay dense; skip it")

    def settings(self, loading: Loading) -> dict[str, Any]:
        """Returns the export's `quantization_config`.

        transformers reads all experts with the first group that has a pattern with "experts" in it.
        """
        groups: dict[str, dict[str, Any]] = {}
        dense: list[str] = []
        for name, group in self.groups.items():
            names = list(dict.fromkeys([name, loading.module_names.get(name, name)]))
            if group is None:
                dense += names
            elif not _is_expert(name):
                groups.setdefault(json.dumps(group), group | {"targets": []})["targets"] += names
            else:
                if group["weights"]["strategy"] == "tensor_group":
                    raise refusal(name, "transformers drops the global scale of experts in NVFP4; use INT4 or MXFP4")
                experts = groups.setdefault("experts", group | {"targets": []})
                if experts | group != experts:
                    raise refusal(name, "its readers take one scheme for all experts, and an earlier one has another")
                if (target := rf"re:{re.escape(name.rsplit('.', 2)[0])}\.\d+\.\w+$") not in experts["targets"]:
                    experts["targets"].append(target)
        if "experts" in groups and (kind := _unread_by_transformers(groups["experts"]["weights"])):
            warnings.warn(f"transformers cannot read experts with {kind}, and will raise; vLLM can", stacklevel=5)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups.values())},
            "ignore": dense,
            **({"dequantize": True} if loading.must_dequantize else {}),
        }


def _scales_activations(name: str, quantized: Mapping[str, bool]) -> bool:
    """Whether a tensor is a static activation scale of a quantized layer or stack. The export's config has none, and
    vLLM fails on a tensor that it does not expect.
    """
    owner = name.rpartition(".")[0]
    return bool(ACTIVATION_SCALE.search(name)) and any(map(quantized.get, (owner, f"{owner}.0.down_proj")))


def check_ties(tied: Mapping[str, str], known: Container[str] = ()) -> None:
    """Raises for a tie that the reader would not know of, since a tied tensor is stored once.

    `known` has the names in the ties that it knows.
    """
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
    inspect: Inspector,
) -> None:
    """Writes an export into a new or empty folder, which a failure leaves as it was.

    config.json is written after the weights and their index.

    `notes` are those of `CheckpointIndex`.
    """
    if not config.get("tie_word_embeddings"):
        check_ties(notes.get("tied", {}))
    with exclusively(folder):
        if any(folder.iterdir()):
            raise CheckpointError(f"{folder}: it is not empty, and a {METHOD} save replaces nothing; choose another")
        draft = Draft(folder)
        try:
            exported = _Export(draft, config)
            for names in progress(_siblings(layers), "saving", "layers"):
                exported.add({name: layers[name] for name in names})
            if not any(exported.groups.values()):
                raise UnsupportedError(f"no layer is quantized, so there is nothing to save as {METHOD}")
            quantized = {name: group is not None for name, group in exported.groups.items()}
            kept = [name for name in tensors if not _scales_activations(name, quantized)]
            settings = exported.settings(inspect(config, quantized, kept))
            for name in kept:
                draft.add({name: to_host(name, tensors[name])})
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
