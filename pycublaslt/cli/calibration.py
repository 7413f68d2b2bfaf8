"""`pycublaslt quantize --calibration`, which loads the whole model through the plug-in and takes its weights."""

import argparse
import contextlib
import importlib.util
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoints.loading import CheckpointIndex
from ..errors import ArgumentError, CheckpointError, OutOfMemoryError, UnavailableError
from ..policies import QuantPolicy
from ..quant.quantizer import DEFAULT_SCALING
from ..quant.weight import QuantizedWeight
from ..runtime import cuda
from ..runtime.devices import Device
from ..saving import has_transformers
from .stacked_experts import Slice

SELF, NONE = "self", "none"


def _can_load_models() -> bool:
    return has_transformers() and importlib.util.find_spec("accelerate") is not None


def _writes_text(contents: CheckpointIndex) -> bool:
    from ..torch.calibration.samples import can_sample
    from ..torch.models.pretrained import empty_model

    with contextlib.suppress(CheckpointError):
        return can_sample(empty_model(contents.config))
    return False


def chosen(options: argparse.Namespace, contents: CheckpointIndex, policy: QuantPolicy | None, device: Device) -> str:
    """Returns "self", "none" or a file's path."""
    if options.calibration is not None:
        return options.calibration.lower() if options.calibration.lower() in (SELF, NONE) else options.calibration
    pays = policy and policy._code.bits == 4 and options.scaling == DEFAULT_SCALING and not device.is_host
    if pays and not _can_load_models():
        warnings.warn("4-bit weights are better with calibration, which needs pycublaslt[transformers]", stacklevel=2)
    return SELF if pays and _can_load_models() and _writes_text(contents) else NONE


def _batches_in(path: Path, contents: CheckpointIndex) -> list[Any]:
    """Tokenizes a text file, and cuts it into sequences that each begin as the tokenizer begins a text."""
    from transformers import AutoTokenizer

    from ..torch.calibration.samples import BATCH_TOKENS, LENGTH
    from ..torch.models.filling import as_our_errors

    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ArgumentError(
            f"--calibration: {path} cannot be read ({error}); pass self, none or a UTF-8 text file"
        ) from None
    with as_our_errors(contents.folder, "its tokenizer cannot be loaded"):
        tokenizer = AutoTokenizer.from_pretrained(contents.folder, trust_remote_code=False)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if not text.strip() or not ids:
        raise ArgumentError(f"--calibration: {path} gives no tokens; check the file, and the checkpoint's tokenizer")
    first = [token for token in tokenizer("a").input_ids[:1] if token in tokenizer.all_special_ids]
    step, count = LENGTH - len(first), BATCH_TOKENS // LENGTH
    *whole, last = (first + ids[start : start + step] for start in range(0, len(ids), step))
    return [*(whole[start : start + count] for start in range(0, len(whole), count)), [last]]


class Calibration:
    """Calibrates the whole model when its first weight is asked for, by which time the target has been checked."""

    def __init__(self, source: str, contents: CheckpointIndex, device: Device, scaling: str) -> None:
        if scaling != DEFAULT_SCALING:
            raise ArgumentError("--calibration chooses the scales itself; leave out --scaling")
        if not _can_load_models():
            raise UnavailableError("--calibration runs the model, which needs pycublaslt[transformers]; install it")
        self._contents, self._device = contents, device
        self._sample = SELF if source == SELF else _batches_in(Path(source).expanduser(), contents)
        self._places: dict[str, tuple[str, str]] = {}
        self._model: Any = None

    def _load(self, policies: Mapping[str, QuantPolicy], slices: Mapping[str, Slice]) -> None:
        from ..torch.models.filling import as_our_errors
        from ..torch.models.pretrained import empty_model
        from ..torch.models.selection import Selection, heads_of
        from ..torch.models.stock_loading import places_of
        from ..transformers import PycublasltConfig

        empty = empty_model(self._contents.config)
        stacks = {name: each.stack.name for name, each in slices.items() if name in policies}
        self._places = places_of(empty, policies, stacks)
        wanted = {empty.get_submodule(self._places[name][0]): policies[name] for name in self._places}
        selection = Selection(empty, (), quantizes=True)
        names = {module: selection.layers[module] for module in selection.quantized}
        names |= {module: name for module, (name, _) in selection.experts.items()}
        policy, head = (next((wanted[m] for m in modules if m in wanted), None) for modules in (names, heads_of(empty)))
        skip = [name for module, name in names.items() if policy and module not in wanted]
        config = PycublasltConfig(policy, skip=skip, head=head, calibration=self._sample, fuse=False)
        try:
            with as_our_errors(self._contents.folder, "transformers cannot run its model; use --calibration none"):
                options = {"device_map": str(self._device), "quantization_config": config}
                self._model = type(empty).from_pretrained(self._contents.folder, **options)
        except OutOfMemoryError as error:
            raise cuda.out_of_memory(
                f"{error}. Calibration needs room for the quantized model; --calibration none takes one layer at a time"
            ) from None

    def weight(
        self, name: str, policies: Mapping[str, QuantPolicy], slices: Mapping[str, Slice]
    ) -> QuantizedWeight | None:
        """Returns a stored layer's calibrated weight, or None if the model has no use for that layer."""
        from ..torch.layer_types import holds_codes

        if self._model is None:
            self._load(policies, slices)
        owner, layer = self._places.get(name, ("", ""))
        module = self._model.get_submodule(owner)
        return module.weight_named(layer) if holds_codes(module) else None
