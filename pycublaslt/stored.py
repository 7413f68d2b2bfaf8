"""The format of pickles, and all the code that opens what earlier releases stored. `tests/data` has samples of each.

An object's pickled state is a dict with "pickle_version", its own fields under fixed keys, and "attributes" for
whatever torch, a subclass or the user has put on it. Version 0.1 pickled `vars(self)`, which the functions named
`upgrade_*` turn into such a dict.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .errors import CheckpointError

State: TypeAlias = dict[str, Any]

PICKLE_VERSION = 1

# Pickles name their classes by module. These are the modules that have moved, and the classes that were renamed.
_FORMER_MODULES = {
    "ops": "functions",
    "ops.loss_scaler": "functions.loss_scaler",
    "request": "problem.request",
    "routes.bridge": "lowering.bridges",
    "runtime.operands": "calls.operands",
}
_FORMER_CLASSES = {("lowering.bridges", "Bridge"): "LoweringOptions"}

# The names of stages in a tuned choice's JSON, where they differ from the code's.
STAGE_NAMES = {"output_scale": "narrow"}


def register_former_names() -> None:
    for former, current in _FORMER_MODULES.items():
        sys.modules[f"{__package__}.{former}"] = importlib.import_module(f".{current}", __package__)
    for (path, former), current in _FORMER_CLASSES.items():
        module = importlib.import_module(f".{path}", __package__)
        setattr(module, former, getattr(module, current))


def upgrade_kernel_settings(settings: Mapping[str, Any]) -> State:
    """Drops the hash of the kernel's source, which 2f9cf38 stored in a tuned choice."""
    return {name: value for name, value in settings.items() if name != "source"}


def pickled(attributes: State, keys: Mapping[str, str], **fields: Any) -> State:
    """Returns an object's state. `keys` gives the fixed key for each private attribute that is stored as it is."""
    renamed = {key: attributes[name] for name, key in keys.items() if name in attributes}
    others = {name: value for name, value in attributes.items() if name not in keys}
    return {"pickle_version": PICKLE_VERSION, "attributes": others, **renamed, **fields}


def attributes_in(state: State, keys: Mapping[str, str]) -> State:
    """Returns the attributes that `pickled` was given."""
    return state["attributes"] | {name: state[key] for name, key in keys.items() if key in state}


def current(state: State, upgrade: Callable[[State], State]) -> State:
    """Returns an unpickled state in the current format."""
    if "pickle_version" not in state:
        return upgrade(dict(state))
    check_version(state)
    return state


def check_version(state: State) -> None:
    if state["pickle_version"] > PICKLE_VERSION:
        raise CheckpointError(
            f"this pickle has format version {state['pickle_version']}, but this pycublaslt reads only up to "
            f"{PICKLE_VERSION}; upgrade pycublaslt"
        )


def tune_to_json(tune: Any) -> str | State:
    """Returns a tuning mode as it is, and a given choice as plain data."""
    return tune if isinstance(tune, str) else tune.to_json()


def settings_of(request: Any, tune: Any) -> State:
    """Returns a GEMM's `Request` and its tuning mode or given choice as plain data."""
    return {
        "activation": request.activation,
        "precision": request.precision.value,
        "fast_accumulation": request.fast_accumulation,
        "batch_invariant": request.batch_invariant,
        "workspace_limit": request.workspace_limit,
        "tune": tune_to_json(tune),
    }


def _upgraded(old: State, private: str, **fields: Any) -> State:
    """Returns the state in which each of the space-separated `private` attributes is a key, without its underscore."""
    return pickled(old, {f"_{name}": name for name in private.split()}, **fields)


def _upgrade_layer(old: State, private: str, **fields: Any) -> State:
    parameters, roles = old.pop("_parameters"), old.pop("_roles")
    slots = dict(zip(roles[-len(parameters) :], parameters))
    return _upgraded(old, f"state_bytes is_built is_quantized {private}", parameters=slots, **fields)


def upgrade_linear(old: State) -> State:
    old.setdefault("_norm", None)  # 2f9cf38 had no norms
    return _upgrade_layer(old, "norm", settings=settings_of(old.pop("_request"), old.pop("_tune")))


def upgrade_gated(old: State) -> State:
    halves = [settings_of(request, tune) | {"k_first": k_first} for request, tune, k_first in old.pop("_settings")]
    return _upgrade_layer(old, "norm halves", settings=halves)


def upgrade_mlp(old: State) -> State:
    tunes = [tune_to_json(tune) for tune in old.pop("_tunes")]
    return _upgrade_layer(old, "halves", tunes=tunes, keeps_hidden=old.pop("_keeps_hidden"))


def upgrade_experts(old: State) -> State:
    request, clamps, tune = old.pop("_settings")
    return _upgrade_layer(old, "inner top_k", settings=settings_of(request, tune), clamps=clamps and tuple(clamps))


def upgrade_norm(old: State) -> State:
    eps, offset = old.pop("_options")
    return _upgraded(old, "gain features", eps=eps, offset=offset)


def upgrade_loss_scaler(old: State) -> State:
    ordinal = old.pop("_device").ordinal
    values = dict(zip(("growth_factor", "backoff_factor", "growth_interval"), old.pop("_schedule")))
    values |= {"scale": old.pop("_scale").item(), "clean_steps": old.pop("_clean_steps").item()}
    return _upgraded(old, "", device="cpu" if ordinal < 0 else f"cuda:{ordinal}", state_dict=values)


def upgrade_torch_linear(old: State) -> State:
    """Upgrades a module's state. A quantized weight becomes "former_codes", which the module packs.

    A former Conv1D kept its dense weight as [K, N], which "weight_is_k_first" tells its loader.
    """
    old.pop("_bare_options", None)
    old["_was_conv1d"] = k_first = old.pop("transposed", False)
    fields = {"spec": old.pop("options"), "weight_is_k_first": k_first}
    codes, checksum, dtype = old.pop("weight", None), old.pop("checksum", None), old.pop("_weight_dtype", None)
    if codes is not None:  # tied layers share the empty tensor that marks the device
        fields["former_codes"] = codes, checksum, old["_buffers"].pop("packed"), dtype
    return _upgraded(old, "was_conv1d answers_in_weight_dtype why_dense", **fields)


def upgrade_torch_experts(old: State) -> State:
    layout = old.pop("_layout")
    fields = {
        "layout": layout._asdict() | {"clamps": layout.clamps and tuple(layout.clamps)},
        "former_codes": (*old.pop("plain"), old.pop("_dense_dtype")),
    }
    del old["_global_scales"], old["_dense_shapes"]
    return _upgraded(old, "tune shapes dense_class trained", **fields)
