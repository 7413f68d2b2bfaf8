"""What `from_pretrained` takes as its `quantization_config`."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..arguments import flag
from ..checkpoints.formats.own import METHOD
from ..checkpoints.selection import patterns_of
from ..planning.matmul import TuneLike
from ..policies import NoWeightQuant, QuantPolicy
from ..precision import AMPConfig, PrecisionLike
from ..torch.calibration import samples
from ..torch.models.conversion import check_policies
from ..torch.spec import LayerSpec


def _policy_from(fields: Mapping[str, Any] | None) -> QuantPolicy | NoWeightQuant | None:
    if fields is None:
        return None
    return QuantPolicy(**fields) if fields else NoWeightQuant()


class PycublasltConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` load a transformers model with pycublaslt's linear layers.

    Args:
        policy: A policy such as `lt.PerGroupInt4(128)` quantizes a dense checkpoint while it loads, with the same
            result as `pycublaslt.torch.convert`. Without one, a quantized checkpoint runs with its values unchanged.
        skip: With a policy, the names of further layers to leave dense.
        head: A policy for the output head, which otherwise stays dense. It also applies to a quantized checkpoint.
        calibration: Sample inputs, to which each quantized weight is fitted, as in `pycublaslt.torch.convert`. "self"
            lets a causal language model sample its own text.
        precision, tune: The settings of each layer, as in `lt.plan_matmul`.
        fuse: Whether to apply `pycublaslt.torch.fuse` afterwards.
        graph: Whether `generate` decodes under a CUDA graph where it can. False keeps transformers' own loop.

    Example:
        config = PycublasltConfig(lt.PerGroupInt4(128), calibration="self")
        model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda", quantization_config=config)
    """

    # For a pickle from before there were these settings.
    graph = True
    calibration: str | samples.Batches | None = None

    def __init__(
        self,
        policy: QuantPolicy | NoWeightQuant | None = None,
        *,
        skip: str | Iterable[str] = (),
        head: QuantPolicy | NoWeightQuant | None = None,
        calibration: samples.CalibrationLike = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        fuse: bool = True,
        graph: bool = True,
    ) -> None:
        spec = LayerSpec.checked(None, precision, tune)
        check_policies(spec, policy=policy, head=head)
        self.quant_method = METHOD
        self.policy, self.head, self.skip = policy, head, patterns_of(skip)
        self.calibration = samples.checked(calibration, policy, head)
        self.precision, self.tune, self.fuse = spec.precision, spec.tune, flag("fuse", fuse)
        self.graph = flag("graph", graph)
        # A saved model's settings, which take the place of `policy`, `head` and `skip`.
        self._saved: dict[str, Any] = {}

    def _spec(self) -> LayerSpec:
        return LayerSpec.checked(None, self.precision, self.tune)

    def _for_checkpoint(self, settings: Any) -> "PycublasltConfig":
        """Returns a copy that knows what a pycublaslt checkpoint lists."""
        twin, settings = copy.copy(self), dict(settings)
        if settings.get("quant_method") == METHOD:
            twin._saved = {key: settings[key] for key in ("format_version", "shards", "layers") if key in settings}
        return twin

    def to_dict(self) -> dict[str, Any]:
        """Returns the config as plain JSON data."""
        policies = {name: each and dict(vars(each)) for name, each in (("policy", self.policy), ("head", self.head))}
        amp = self._spec().precision
        running = vars(amp) | {"precision": amp.precision.value}
        source = self._saved or {**policies, "skip": list(self.skip)}
        if self.calibration and not self._saved:  # batches are no JSON data, so `from_dict` refuses the word for them
            source["calibration"] = "batches" if isinstance(self.calibration, samples.Batches) else self.calibration
        return {"quant_method": METHOD, **running, "tune": self.tune, "fuse": self.fuse, "graph": self.graph, **source}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Makes a config from the result of `to_dict`, or from a saved checkpoint's settings."""
        flags = {name: config_dict[name] for name in ("fast_accumulation", "batch_invariant") if name in config_dict}
        config = cls(
            _policy_from(config_dict.get("policy")),
            head=_policy_from(config_dict.get("head")),
            precision=AMPConfig(config_dict.get("precision", "default"), **flags),
            **{
                name: config_dict[name]
                for name in ("skip", "calibration", "tune", "fuse", "graph")
                if name in config_dict
            },
        )._for_checkpoint(config_dict)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config
