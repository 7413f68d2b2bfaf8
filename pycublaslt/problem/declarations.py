"""How an operand and a stage are declared. table.py has the declarations."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from ..steps.epilogue import Terms
from ..steps.host import Values
from ..steps.step import Step


class Kind(enum.Enum):
    """Says what an operand holds, which decides its dtype and the tuner's sample data."""

    VALUE = "a float of 16 bits or more"
    SCALE = "a positive float32"
    INDEX = "an integer, as its 32-bit words"


class Form(enum.Enum):
    """The shape in which the caller gives an operand."""

    MATRIX = "that of a product or of the result, or one that broadcasts to it"
    VECTOR = "one value for each position of its last axis"
    SCALES = "one value, or one for each row, column or block of a factor"
    SINGLE = "one value"


class Role(NamedTuple):
    """An operand. Every operand has the batch axes and then two more, which `axes` names by what they run along:

    m  the rows     k  the sum     n  the GEMM's columns     o  the result's columns     -  none of these
    """

    name: str
    axes: str
    form: Form = Form.MATRIX
    kind: Kind = Kind.VALUE
    written: bool = False
    may_be_out: bool = False  # the caller may pass the result's own array for it
    public: bool = True  # a keyword of `matmul`; the others serve the layers


class Stage(NamedTuple):
    """Something that is done to `a` before the GEMM, or to its result after it. Any of its operands asks for it."""

    name: str
    roles: tuple[Role, ...]
    compute: Callable[[Values, Terms], Values]  # its NumPy form
    # Its small kernel, for where a GEMM kernel does not fuse it. That takes the stage's operands, "source" and "out",
    # each
    # with one batch axis, and then any option. None for the stages that share the finish and gradient kernels.
    step: Callable[..., Step] | None = None
    option: str | None = None  # a field of the problem and of the request, which asks for it too
    before_product: bool = False
    columns_per_result: int = 1  # it turns this many neighbouring runs of columns into one
    run: int = 1  # the columns in such a run
