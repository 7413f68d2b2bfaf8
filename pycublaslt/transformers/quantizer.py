"""The quantizer that transformers calls at each stage of `from_pretrained`."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn

from ..checkpoints import folders
from ..checkpoints.loading import CheckpointIndex, is_quantized_tensor
from ..checkpoints.selection import skipped
from ..errors import ArgumentError, CheckpointError, UnsupportedError
from ..policies import QuantPolicy
from ..quant.quantizer import DEFAULT_SCALING
from ..torch import Linear, fuse, warm_up
from ..torch.annotations import DuckModule
from ..torch.calibration import samples
from ..torch.cuts import failing_together
from ..torch.decoding.launching import has_tensor_cores_for
from ..torch.layer_types import linear_layers
from ..torch.models.calibrating import calibrate
from ..torch.models.conversion import head_targets, heads_to_quantize, quantize_heads
from ..torch.models.installing import convert_layers, dequantize, finish
from ..torch.models.selection import heads_of
from ..torch.models.transformers_saving import Saver
from ..torch.module import QuantizedModule
from ..torch.spec import LayerSpec
from . import attention, decoding
from .config import PycublasltConfig
from .loaders import DenseSource, LaterConversion, QuantizedSource

_WARM_ROWS = 8192  # more rows run on the same kernels


@contextlib.contextmanager
def _optional(action: str) -> Iterator[None]:
    """Turns the failure of an optimisation into a warning, since the model is right without it."""
    try:
        yield
    except Warning:  # which the caller's filter has made an error
        raise
    except Exception as error:
        warnings.warn(f"the model is loaded, but {action} failed ({type(error).__name__}: {error})", stacklevel=6)


def _kinds_of_devices(device_map: Any) -> set[str]:
    """Returns none for a map such as "auto", which transformers has yet to work out."""
    places = device_map.values() if isinstance(device_map, Mapping) else ()
    return {
        "disk" if place == "disk" else "cuda" if isinstance(place, int) else torch.device(place).type
        for place in places
    }


def _stays_on_cpu(device_map: Any) -> bool:
    return device_map is None or _kinds_of_devices(device_map) == {"cpu"} or not torch.cuda.is_available()


def _refuse_offloading(device_map: Any) -> None:
    kinds = _kinds_of_devices(device_map)
    if "disk" in kinds or kinds > {"cpu"}:
        raise UnsupportedError(
            "device_map: it offloads a part of the model to the CPU or the disk, which pycublaslt does not support; "
            "put all of it on GPUs, if need be with fewer bits or a larger max_memory"
        )


def _is_split(model: DuckModule) -> bool:
    """Whether transformers divides the model's layers or experts among ranks. It raises for any other distribution."""
    settings = getattr(model.config, "distributed_config", None)
    for name in ("fsdp_size", "pp_size", "dp_replicate_size"):
        if (getattr(settings, name, None) or 1) > 1:
            raise UnsupportedError(f"distributed_config: {name} is not supported; use tensor or expert parallelism")
    return settings is not None and dist.is_initialized() and dist.get_world_size() > 1


def _refuse_stray_codes(files: Sequence[str]) -> None:
    """Raises for quantized tensors without a config. transformers would skip them, and leave their layers random."""
    for file in (file for file in files if file.endswith(".safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if is_quantized_tensor(name):
                    raise CheckpointError(
                        f"{file}: {name} is quantized, but config.json has no quantization_config; restore that or, "
                        "for a converted model's state_dict, convert the model and use load_state_dict"
                    )


def _quantized_contents(files: Sequence[str]) -> CheckpointIndex | None:
    """Opens the checkpoint if it is quantized.

    transformers cannot be asked, since it takes formats that it does not know for dense.
    """
    folder = Path(files[0]).parent
    listed = folders.list_files(folder)
    if folders.reader_for(folders.read_config(folder, listed), listed) is None:
        _refuse_stray_codes(files)
        return None
    contents = CheckpointIndex(folder)
    if Path(files[0]).name not in {stored.path.name for stored in contents.stored.values()}:
        raise CheckpointError(f"{files[0]}: of a quantized checkpoint only the main files are read; leave out variant")
    return contents


class Quantizer(Saver):
    quantization_config: PycublasltConfig

    def __init__(self, quantization_config: PycublasltConfig, **options: Any) -> None:
        super().__init__(copy.copy(quantization_config), **options)  # saving changes it
        self._loader: DenseSource | LaterConversion | QuantizedSource | None = None

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """Checks the device map.

        transformers passes the caller's, and calls again once one such as "auto" is worked out.
        """
        _refuse_offloading(device_map)
        if self.pre_quantized:
            self._refuse_requantizing()
        if self._loader:
            self._loader.place(device_map)

    def _refuse_requantizing(self) -> None:
        if self.quantization_config.policy or self.quantization_config.skip:
            raise ArgumentError(
                "policy, skip: the checkpoint is quantized already, and is never requantized; pass PycublasltConfig() "
                "without them to run it as it is, or load the dense model"
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """Names the first shard of `save_model`'s files.

        This is the only hook that has the config before the files are looked for.
        """
        if shards := self.quantization_config._saved.get("shards"):
            config.transformers_weights = shards[0]
        return config

    update_tp_plan = update_attn_implementation  # its place in transformers 5.17

    def _process_model_before_weight_loading(
        self, model: nn.Module, checkpoint_files: Sequence[str] | None = None, device_map: Any = None, **_: Any
    ) -> None:
        config = self.quantization_config
        is_split = _is_split(model)
        if is_split and config.precision.batch_invariant:
            raise UnsupportedError("precision: the sums over ranks are not batch-invariant; leave that out")
        if is_split and (config.calibration or isinstance(config.head, QuantPolicy)):
            raise UnsupportedError(
                "calibration, head: they cannot apply to a model that is split over ranks; quantize it with "
                "`pycublaslt quantize`, and load the result"
            )
        vars(model.config).pop("transformers_weights", None)
        if isinstance(config.head, QuantPolicy):
            heads_of(model, must_exist=True)  # so that it raises before any weight is read
        samples.check_suits(config.calibration, model)
        if contents := _quantized_contents(checkpoint_files) if checkpoint_files else None:
            self._refuse_requantizing()
            self._loader = QuantizedSource(model, config, contents)
        elif self.pre_quantized:
            raise CheckpointError(
                "config has a quantization_config, but the checkpoint's config.json has none; pass the quantized folder"
            )
        else:
            if config.policy is None and config.head is None:
                warnings.warn(
                    "this checkpoint is dense, and stays so without a policy; pass one, such as lt.PerGroupInt4(), or "
                    "lt.NoWeightQuant() to silence this warning",
                    stacklevel=4,
                )
            waits = config.calibration and _stays_on_cpu(device_map)
            self._loader = (
                LaterConversion(model, config) if waits else DenseSource(model, config, checkpoint_files or ())
            )
        if is_split:
            self._once_split(model, device_map)
        elif not isinstance(device_map, str):
            self._loader.place(device_map)

    def _once_split(self, model: nn.Module, device_map: Any) -> None:
        """transformers splits the model after the last hook before loading, and then asks for its `state_dict`."""

        def follow(*_: Any) -> None:
            handle.remove()
            assert isinstance(self._loader, DenseSource | QuantizedSource)
            self._loader.follow_split()
            self._loader.place(device_map)

        if isinstance(self._loader, QuantizedSource):
            self._loader.prepare_split()
        handle = model.register_state_dict_pre_hook(follow)

    def _convert_model_for_quantization(self, model: nn.Module) -> None:
        """Does nothing, since pycublaslt needs none of transformers' replacement modules."""

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        return bool(self._loader and self._loader.takes(param_name))

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        return (self._loader and self._loader.element_bytes(param_name)) or param.element_size()

    def get_quantize_ops(self) -> Any:
        # transformers has just reserved one block for the whole model, from which no passing weight could be freed.
        torch.cuda.empty_cache()
        return self._loader

    def _process_model_after_weight_loading(self, model: DuckModule, **_: Any) -> nn.Module:
        assert self._loader
        with failing_together() if (is_split := _is_split(model)) else contextlib.nullcontext():
            self._loader.finish()
        self._quantize_the_rest(model)
        if not is_split:  # the wrappers of a split layer have taken hold of its forward pass
            if self.quantization_config.precision.batch_invariant:  # which torch's layers are not
                convert_layers(linear_layers(model).values(), self.quantization_config._spec())
            self._convert_dense_heads(model)
        self._loader, layers = None, [module for module in model.modules() if isinstance(module, Linear)]
        if layers and self.quantization_config.fuse:
            with _optional("fusing"):
                fuse(model)
        converted = [module for module in model.modules() if isinstance(module, QuantizedModule)]
        if any(weight.is_cuda for module in converted for weight in module.parameters()):
            with _optional("warming up"):
                warm_up(model, _WARM_ROWS)
                attention.warm_up(model)
                if model.can_generate():
                    decoding.warm_up(model)
        return model

    def _quantize_the_rest(self, model: DuckModule) -> None:
        """Calibrates, and quantizes the output heads."""
        config, spec = self.quantization_config, self.quantization_config._spec()
        heads = heads_to_quantize(model, config.head) if isinstance(config.head, QuantPolicy) else []
        if config.calibration:
            layers = self._loader.calibration_targets() if isinstance(self._loader, DenseSource) else {}
            if targets := layers | head_targets(heads, config.head):
                calibrate(model, config.calibration, targets, DEFAULT_SCALING, spec)
            if isinstance(config.calibration, samples.Batches):  # the model must not keep the user's data
                config.calibration = None
        if isinstance(config.head, QuantPolicy):
            quantize_heads(heads, config.head, DEFAULT_SCALING, spec)
        finish(model)

    def _convert_dense_heads(self, model: nn.Module) -> None:
        """Puts 16-bit output heads on pycublaslt's dense kernel, with their weights, ties and precision unchanged."""
        modules = dict(model.named_modules(remove_duplicate=False))
        left = {modules[name] for name in skipped(list(modules), self.quantization_config.skip)}
        heads = [head for head in heads_of(model) if type(head) is nn.Linear and head not in left]
        convert_layers(
            [head for head in heads if has_tensor_cores_for(head.weight)], LayerSpec.checked(None, None, "auto")
        )

    def describe_decoding(self, model: DuckModule) -> str | None:
        return decoding.describe(model) if model.can_generate() else None

    def record(self, model: DuckModule, settings: dict[str, Any]) -> None:
        self.quantization_config._saved = settings
        model.config.quantization_config = self.quantization_config

    def _dequantize(self, model: DuckModule, dtype: Any = None) -> nn.Module:
        dequantize(model, dtype if isinstance(dtype, torch.dtype) else model.dtype)
        for inner in model.modules():
            vars(inner).pop("hf_quantizer", None)
        return model
