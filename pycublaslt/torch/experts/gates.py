"""Tells which gate a transformers experts module has, by running its code."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...steps.activations import ACTIVATIONS, activate
from ...steps.gate import CLAMP_MODES, Clamps, gating
from ...steps.host import Values
from ..annotations import DuckModule
from ..hooks import has_hooks
from ..structure.interpreter import CASTS, ELEMENTWISE, Interpreter, NotUnderstoodError, Place
from ..structure.reads import Reads
from .layout import Layout, has_stacked_experts

_GATE_OPERATIONS = {*CASTS, *ELEMENTWISE, "chunk", "split", "clamp"}
_TOLERANCE = 1e-6  # some activations have constants of few digits; GELU's two forms differ by 5e-4


def _with_children(module: DuckModule) -> dict[str, nn.Module]:
    return dict(module.named_modules(remove_duplicate=False))


def _inputs_of_gate(width: int) -> Values:
    """Returns rows of such different sizes that any clamp shows."""
    return np.random.default_rng(0).standard_normal((64, width)) * np.geomspace(0.1, 1e12, 64)[:, None]


def _run_gate(module: nn.Module, kind: type, layout: Layout, inner: int) -> tuple[Values, Any, Interpreter]:
    """Returns some inputs of the module's gate, and its result for them, which is None if that is not understood."""
    interpreter = Interpreter(_with_children(module), _GATE_OPERATIONS)
    z, name = _inputs_of_gate(inner * (1 + layout.has_gate)), "_apply_gate" if layout.has_gate else "act_fn"
    if hasattr(module, name):
        gate = interpreter.attribute(Place(""), name)
    else:  # quantized experts have lost their class's methods
        gate = functools.partial(interpreter.attribute(kind, name), Place(""))
    return z, interpreter.result_of(gate, torch.tensor(z, device="cpu")), interpreter


def _run_batched_gate(module: nn.Module, kind: type, features: int) -> tuple[Values, Any, Interpreter]:
    """The same for a module without flags, whose forward pass must be a gated MLP with its `act_fn`.

    That is checked on two experts whose weights only scale their rows.
    """
    inner, gains = min(32, features // 3), torch.tensor([1.0, 2.0], dtype=torch.float64, device="cpu")[:, None, None]
    shapes = {"gate_up_proj": (features, 2 * inner), "down_proj": (inner, features)}
    weights = {name: gains * torch.eye(*shape, device="cpu") for name, shape in shapes.items()}
    interpreter = Interpreter(_with_children(module), {*_GATE_OPERATIONS, "view", "bmm"}, weights)
    z, row_gains = _inputs_of_gate(2 * inner), gains.flatten().repeat_interleave(32)[:, None]
    x = nn.functional.pad(torch.tensor(z, device="cpu"), (0, features - 2 * inner)) / row_gains
    y = interpreter.result_of(interpreter.attribute(kind, "forward"), Place(""), x)
    gate, up = torch.tensor(z, device="cpu").chunk(2, 1)
    activated = interpreter.result_of(interpreter.attribute(Place(""), "act_fn"), gate)
    if not (inner and isinstance(y, Tensor) and isinstance(activated, Tensor) and y.shape == x.shape):
        raise NotUnderstoodError
    expected = nn.functional.pad(hidden := activated * up, (0, features - inner)) * row_gains
    return z, hidden if torch.allclose(y, expected, rtol=_TOLERANCE, atol=0) else None, interpreter


def _gates(numbers: Iterable[float]) -> Iterator[tuple[str | None, Clamps | None]]:
    """Yields the gates that pycublaslt has, with these numbers as their constants, and the usual ones first."""
    yield from ((activation, None) for activation in ACTIVATIONS)
    constants = sorted({1.0, *(float(each) for each in numbers if 0 < each < 1e30)})
    for up_limit, mode in itertools.product([None, *constants], CLAMP_MODES):
        for limit, alpha, up_offset in itertools.product(constants, constants, (1.0, 0.0)):
            yield "silu", Clamps(limit, alpha, up_offset, mode, up_limit)


def _with_its_gate(module: nn.Module, kind: type, layout: Layout, shape: Sequence[int]) -> tuple[Layout, Reads] | None:
    """Returns the layout with the gate that the class `kind` applies, and what that gate reads.

    `shape` is that of the down projection, [E, H, I].
    """
    try:
        if layout.is_batched:
            z, found, interpreter = _run_batched_gate(module, kind, shape[1])
        else:
            z, found, interpreter = _run_gate(module, kind, layout, shape[2])
    except NotUnderstoodError:
        return None
    halves = layout.halves(z) if layout.has_gate else (z,)
    if not isinstance(found, Tensor) or found.shape != halves[0].shape:
        return None

    def fits(activation: str | None, clamps: Clamps | None, columns: slice) -> bool:
        parts = [half[:, columns] for half in halves]
        with np.errstate(over="ignore"):
            factors = gating(activation, clamps, *parts) if layout.has_gate else (activate(activation, *parts), 1)
        exact, other = np.multiply(*factors), np.abs(factors[1])
        return bool((abs(found.numpy()[:, columns] - exact) <= _TOLERANCE * (abs(exact) + other)).all())

    for activation, clamps in _gates(interpreter.numbers):
        if fits(activation, clamps, slice(2)) and fits(activation, clamps, slice(None)):  # the first costs little
            return layout._replace(activation=activation, clamps=clamps), interpreter.reads
    return None


def layout_of(module: nn.Module) -> Layout | None:
    """Returns None unless pycublaslt's layer computes what this dense module does."""
    if not has_stacked_experts(module):
        return None
    layout = Layout.by_flags(module)
    names = {name for name, _ in module.named_parameters(recurse=not layout.has_post_norm)}
    if names != {*layout.weight_names, *layout.bias_names}:
        return None
    found = _with_its_gate(module, type(module), layout, layout.shapes_in(module)["down"])
    return found[0] if found else None


def gate_has_hooks(module: nn.Module) -> bool:
    """Whether the module's activation has a hook, which the kernels would skip."""
    activation = module._modules.get("act_fn")
    return activation is not None and has_hooks(activation)


def gate_has_changed(module: nn.Module) -> bool:
    """Whether `current_layout` must be asked again, because something that the gate reads has another value."""
    reads = module.__dict__.get("_gate_reads")
    return reads is None or reads.first_change(_with_children(module)) is not None


def current_layout(module: DuckModule, kind: type, layout: Layout, shape: Sequence[int]) -> Layout:
    """Returns the layout with the gate as it now is, which the module notes for `gate_has_changed`."""
    if (found := _with_its_gate(module, kind, layout, shape)) is None:
        raise UnsupportedError(
            f"{kind.__name__} now has a gate that pycublaslt's experts lack; undo the change to its activation or "
            "settings, or use dense experts with another experts_implementation"
        )
    module.__dict__.pop("_gate_reads", None)  # it must come after what it refers to, for a deep copy
    layout, module._gate_reads = found
    return layout
