"""The operation, declared once. The checks, the lowering, the tuner and the cache key all read these tables."""

import math
from collections.abc import Collection, Iterable

from ..steps import epilogue, gate, norm
from .declarations import Form, Kind, Role, Stage

# In the order in which they apply.
STAGES = (
    Stage("norm", (Role("gain", "-k", Form.VECTOR, public=False),), norm.normalize, norm.Norm, "norm", True),
    Stage(
        "scale",
        (Role("a_scale", "m-", Form.SCALES, Kind.SCALE), Role("b_scale", "-n", Form.SCALES, Kind.SCALE)),
        epilogue.apply_scales,
    ),
    # These roles are alpha and beta as arrays. As numbers, they are arguments of every launch.
    Stage("alpha", (Role("alpha", "--", Form.SINGLE),), epilogue.apply_alpha),
    Stage("c", (Role("c", "mn", may_be_out=True), Role("beta", "--", Form.SINGLE)), epilogue.add_c),
    Stage("bias", (Role("bias", "mn", Form.VECTOR),), epilogue.add_bias),
    Stage("save", (Role("preactivation", "mn", written=True, public=False),), epilogue.save_preactivation),
    # With a `saved` pre-activation, the result is multiplied by the activation's derivative there.
    Stage("activation", (Role("saved", "mn", public=False),), epilogue.apply_activation, option="activation"),
    # The GEMM's result is the up projection, and `gate` the gate's, from a product of its own.
    Stage("gate", (Role("gate", "mn", public=False),), gate.apply_gate, gate.separate, "gate_activation"),
    # The GEMM's result has both, in alternate runs of columns.
    Stage(
        "paired_gate",
        (Role("gate_bias", "-o", Form.VECTOR, public=False), Role("up_bias", "-o", Form.VECTOR, public=False)),
        gate.apply_paired_gate,
        gate.paired,
        "paired_gate_activation",
        columns_per_result=2,
        run=gate.PAIRED_RUN,
    ),
    Stage("residual", (Role("residual", "mo", may_be_out=True),), epilogue.add_residual),
    Stage(
        "gradients",
        (
            Role("activated", "mo", written=True, public=False),  # receives the activation of `saved`
            Role("bias_grad", "-o", Form.VECTOR, written=True, public=False),  # receives the sum of the rows
        ),
        epilogue.record_gradients,
    ),
    Stage(
        "output_scale",
        (
            Role("out_scale", "--", Form.SINGLE, Kind.SCALE),
            Role("amax_out", "--", Form.SINGLE, Kind.SCALE, written=True),
        ),
        epilogue.scale_output,
    ),
)

_ALWAYS_PRESENT = (Role("a", "mk"), Role("b", "kn"), Role("out", "mo", written=True))
# groups.py explains these.
_GROUPING = (
    Role("offsets", "--", kind=Kind.INDEX),
    Role("sources", "m-", kind=Kind.INDEX, public=False),
    Role("ids", "m-", kind=Kind.INDEX, public=False),
    Role("shares", "-m", public=False),
    Role("up_b", "ko", public=False),
)
_OF_STAGES = tuple(role for stage in STAGES for role in stage.roles)

STAGE_NAMED = {stage.name: stage for stage in STAGES}
ROLES = {role.name: role for role in (*_ALWAYS_PRESENT, *_GROUPING, *_OF_STAGES)}
WRITTEN = tuple(name for name, role in ROLES.items() if role.written)
MAY_BE_OUT = tuple(name for name, role in ROLES.items() if role.may_be_out)
IN_PLACE = tuple(("out", role) for role in MAY_BE_OUT)  # the written and read roles that may be one array
OPTIONS = tuple(stage.option for stage in STAGES if stage.option)


def stages_asked_by(names: Collection[str]) -> list[Stage]:
    """Returns the stages that the operands and options with these names call for."""
    return [stage for stage in STAGES if stage.option in names or any(role.name in names for role in stage.roles)]


def columns_per_result(stages: Iterable[str]) -> int:
    return math.prod([STAGE_NAMED[name].columns_per_result for name in stages])


def result_run(stages: Iterable[str]) -> int:
    """Returns the fewest neighbouring results that come from one unbroken range of the GEMM's columns."""
    return math.lcm(*[STAGE_NAMED[name].run for name in stages])
