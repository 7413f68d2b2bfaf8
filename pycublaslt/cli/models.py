"""`pycublaslt tune`, `bench` and `quantize`, which all walk a checkpoint's layers, one at a time."""

import argparse
import contextlib
import statistics
from collections.abc import Collection, Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from .. import dtypes
from ..arguments import check_type
from ..calls.operands import Spec
from ..checkpoints import companions, exporting, folders
from ..checkpoints.formats.reader import StoredLayer
from ..checkpoints.loading import CheckpointIndex, Lazy
from ..checkpoints.saving import save
from ..checkpoints.selection import routers, skipped
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError
from ..layers.linear import Linear
from ..planning.ahead import tune_all
from ..planning.candidates import build
from ..planning.planner import Decision, decide
from ..planning.tuning.bench import bench_for
from ..policies import QuantPolicy
from ..problem.problem import Problem
from ..problem.request import Request
from ..problem.rows import bucket_tops
from ..progress import progress
from ..quant import quantizer
from ..quant.transfers import to_framework
from ..quant.weight import QuantizedWeight
from ..runtime.cuda import gpu_available
from ..runtime.devices import Device, parse_device, using
from ..runtime.store import cache_dir, check_writable
from ..saving import ask_transformers, has_transformers
from . import calibration
from .stacked_experts import Slice, slices_in

# Each name's code, and its usual group size.
POLICIES = {
    "int4": ("int4", 128),
    "int8": ("int8", None),
    "fp8": ("fp8_e4m3", None),
    "fp4": ("fp4_e2m1", 32),
    "nf4": ("nf4", 64),
    "none": None,
}
_BURSTS = 7


def _policy(options: argparse.Namespace) -> QuantPolicy | None:
    if (preset := POLICIES.get(options.policy)) is None:
        if options.group_size or options.zero_points or options.skip:
            raise ArgumentError("--group-size, --zero-points and --skip say how to quantize; give a --policy too")
        return None
    code, size = preset
    if options.group_size:
        size = None if options.group_size == "row" else int(options.group_size)
    return QuantPolicy(code, size, options.zero_points)


def _dense_layers_and_heads(contents: CheckpointIndex) -> tuple[set[str], set[str]]:
    """Returns the layers that `convert` would leave dense, and the output heads among them.

    The layers' names tell some of them. transformers tells the rest, if it is installed and knows the model.
    """
    heads = {name for name in contents.layers if name.rpartition(".")[2] == "lm_head"}
    dense = heads | (routers([*contents.layers, *contents.others]) & contents.layers.keys())
    if has_transformers() and contents.config.has("model_type"):
        from ..torch.models.stock_loading import layers_by_role

        with contextlib.suppress(CheckpointError):
            models_dense, models_heads = layers_by_role(contents)
            return dense | models_dense, heads | models_heads
    return dense, heads


def _policies_by_layer(
    contents: CheckpointIndex, options: argparse.Namespace, names: Collection[str], left: set[str]
) -> dict[str, QuantPolicy]:
    """Returns the policy of each layer that is to be quantized. `left` are those that --skip names."""
    policy, preset = _policy(options), POLICIES.get(options.head)
    if policy and not all(map(contents.is_dense, contents.layers)):
        raise ArgumentError(f"--policy: {contents.folder} is quantized already, and is never requantized; use none")
    dense, heads = _dense_layers_and_heads(contents) if policy or preset else (set(), set())
    policies = {name: policy for name in names if name not in left and name not in dense} if policy else {}
    if not preset:
        return policies
    if not heads or not all(map(contents.is_dense, heads)):
        raise ArgumentError(
            f"--head: {contents.folder} stores no dense output head of its own; if the head is tied to the embedding, "
            "load the model with PycublasltConfig(head=...) and save it"
        )
    if heads & left:
        raise ArgumentError("--skip names the output head, but --head gives it a policy; pass only one of them")
    return policies | dict.fromkeys(heads, QuantPolicy(*preset))


def _layers_of(
    contents: CheckpointIndex,
    options: argparse.Namespace,
    device: Device,
    dtype: DType | None,
    scaling: str = quantizer.DEFAULT_SCALING,
    slices: Mapping[str, Slice] = MappingProxyType({}),
    fitted: calibration.Calibration | None = None,
    **settings: Any,
) -> Lazy[Linear]:
    left = skipped([*contents.layers, *slices], options.skip)
    names = [*contents.layers, *_not_skipped(slices, left)]
    if not contents.layers:
        raise ArgumentError(f"{contents.folder} has no linear layers")
    policies = _policies_by_layer(contents, options, names, left)
    quantizer.check_scaling(scaling, _policy(options) or next(iter(policies.values()), None))
    if fitted and not policies:
        raise ArgumentError("--calibration says how to quantize; give a --policy too")

    def layer(name: str) -> Linear:
        if name in slices:
            source = StoredLayer(name, {"weight": slices[name].stack})
            weight, bias = to_framework(np.ascontiguousarray(slices[name].weight()), "foreign", device), None
        else:
            source, (weight, bias) = contents.layers[name], contents.parameters(name, device, dtype)
        calibrated = fitted.weight(name, policies, slices) if fitted and name in policies else None
        try:
            if name in policies:
                weight = (
                    quantizer.quantize(weight, policies[name], scaling=scaling) if calibrated is None else calibrated
                )
        except (ArgumentError, ArgumentTypeError) as error:
            source.refuse(f"{error}; leave it dense with --skip")
        return contents.linear(name, weight, bias, settings)

    return Lazy(dict.fromkeys(names), layer, "")


def _not_skipped(slices: Mapping[str, Slice], left: set[str]) -> list[str]:
    """Returns the experts' layers to quantize. A module's experts are quantized together or not at all."""
    modules = {name.rsplit(".", 2)[0] for name in slices.keys() & left}
    if remaining := [name for name in slices if name not in left and name.rsplit(".", 2)[0] in modules]:
        raise ArgumentError(
            f"--skip leaves {remaining[0]} to be quantized, but not all experts of its module; name all or none"
        )
    return [name for name in slices if name not in left]


def _shaped_layers(options: argparse.Namespace, device: Device, dtype: DType, **settings: Any) -> Iterator[Linear]:
    if options.skip or options.head or options.revision:
        raise ArgumentError("--skip, --head and --revision go with a checkpoint, not with --shape")
    policy, pattern = _policy(options), (np.random.default_rng(0).standard_normal(65521) / 50).astype(dtype.numpy)
    for n, k in options.shape:
        with using(device):
            weight = to_framework(np.resize(pattern, (n, k)), "foreign", device)
        yield Linear(quantizer.quantize(weight, policy) if policy else weight, **settings, name=f"{n}x{k}")


def _distinct_layers(options: argparse.Namespace) -> Iterator[tuple[Linear, DType]]:
    """Yields one of each kind of layer that would share its plans, with the dtype of its activations."""
    settings, device = {"precision": options.precision, "activation": options.activation}, parse_device(options.device)
    Request.parse(options.activation, None, options.precision, None)
    contents = None if options.shape else CheckpointIndex(options.source, options.revision)
    stored = contents.config.get(str, "dtype", "torch_dtype", default=None) if contents else None
    check_type("--dtype", dtype := dtypes.dtype(options.dtype or stored or "bf16", "--dtype"))
    layers = (
        _layers_of(contents, options, device, dtype, **settings).values()
        if contents
        else _shaped_layers(options, device, dtype, **settings)
    )
    seen: set[Hashable] = set()
    for layer in progress(layers, "layers", "layers"):
        if (kind := (layer._operation, *layer._operands().values())) not in seen:
            seen.add(kind)
            yield layer, dtype


def _problem_of(layer: Linear, rows: int, dtype: DType) -> Problem:
    (work,) = layer._passes(layer._operation, rows, dtype, False, None)
    return work.products[0].problem


def _columns(layer: Linear, rows: int) -> dict[str, Any]:
    weight = layer.weight.policy if isinstance(layer.weight, QuantizedWeight) else layer.dtype
    return {"layer": layer.name, "M": rows, "N": layer.out_features, "K": layer.in_features, "weight": str(weight)}


def _outcome(decision: Decision) -> dict[str, Any]:
    return {"route": decision.choice.route, "source": decision.source}


def tune(options: argparse.Namespace) -> dict[str, Any]:
    effort = "exhaustive" if options.exhaustive else "measure"
    check_writable()
    products = [
        (_columns(layer, rows), _problem_of(layer, rows, dtype))
        for layer, dtype in _distinct_layers(options)
        for rows in options.rows or bucket_tops(options.max_rows, isinstance(layer.weight, QuantizedWeight))
    ]
    measured, results = tune_all([(problem, effort) for _, problem in products]), []
    for columns, problem in products:
        decision = measured.pop(problem, None) or decide(problem, effort)
        microseconds = decision.entry.microseconds if decision.entry else None
        results.append(columns | _outcome(decision) | {"microseconds": microseconds})
    return {
        "plans": results,
        "cache": str(cache_dir()),
        "measured": sum(row["source"] == "measured" for row in results),
    }


def _microseconds(decision: Decision) -> float:
    with using(decision.problem.device), bench_for(decision.problem) as bench:
        burst = bench.timer(build(bench.problem, decision.choice))
        return statistics.median(burst() for _ in range(_BURSTS))


def bench(options: argparse.Namespace) -> dict[str, Any]:
    results = []
    for layer, dtype in _distinct_layers(options):
        weight = Spec((layer.out_features, layer.in_features), dtype, device=layer.device)
        bias = None if layer.bias is None else Spec((layer.out_features,), dtype, device=layer.device)
        dense = Linear(weight, bias, activation=layer.activation)
        for rows in progress(options.rows, layer.name, "row counts"):
            decision = decide(_problem_of(layer, rows, dtype), "auto")
            ours, theirs = _microseconds(decision), _microseconds(decide(_problem_of(dense, rows, dtype), "heuristic"))
            times = {"microseconds": ours, "dense_untuned": theirs, "speed_up": theirs / ours}
            results.append(_columns(layer, rows) | _outcome(decision) | times)
    return {"times": results, "device": parse_device(options.device).model}


def quantize(options: argparse.Namespace) -> dict[str, Any]:
    device = parse_device(options.device or ("cuda" if gpu_available() else "cpu"))
    contents = CheckpointIndex(folders.locate(options.source, options.revision, whole=True))
    target, config = folders.as_path("target", options.target), contents.config.data
    found = companions.files_in(contents.folder, but=target.resolve())
    read = {stored.path for stored in contents.stored.values()} | {contents.reader and contents.reader.settings.path}
    unread = {name: path for name, path in found.items() if path not in read and not name.endswith(".index.json")}
    files = {name: path for name, path in unread.items() if not companions.is_weights(name)}
    if contents.reader:  # they describe weights that are not in the target
        files = {name: path for name, path in files.items() if name.lower() not in folders.SIDE_FILES}
    slices = slices_in(contents, options.format != exporting.METHOD) if _policy(options) else {}
    sample = calibration.chosen(options, contents, _policy(options), device)
    fitted = None if sample == calibration.NONE else calibration.Calibration(sample, contents, device, options.scaling)
    layers, notes = _layers_of(contents, options, device, None, options.scaling, slices, fitted), contents.notes
    split = {each.stack.name for name, each in slices.items() if name in layers}
    kept = {name: stored for name, stored in contents.others.items() if name not in split}
    tensors = Lazy(kept, lambda name: kept[name].array(), "")
    save(
        target,
        layers,
        tensors,
        config,
        format=options.format,
        files=files,
        files_are_all=True,
        notes=notes,
        inspect=ask_transformers,
    )
    saved = CheckpointIndex(target)
    dense = sum(map(saved.is_dense, saved.layers))
    sizes = [sum(stored.nbytes for stored in each.stored.values()) for each in (contents, saved)]
    return {
        "folder": str(target),
        "quantized_layers": len(saved.layers) - dense,
        "dense_layers": dense,
        "calibration": sample,
        "bytes_before": sizes[0],
        "bytes_after": sizes[1],
        "files_copied": len(files),
        "files_not_copied": ", ".join(sorted(unread.keys() - files.keys())) or "none",
    }
