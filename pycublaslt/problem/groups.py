"""The shapes of a grouped GEMM: rows [M, K] that are sorted by group, and a matrix [G, K, N] for each group.

"offsets" has each group's end. A layer of experts has further operands:

    sources  for each sorted row, the row of `a` that it stands for
    up_b     the up projection's matrices, laid out as `b`, which has the gate's. Their columns pair up in the GEMM
    ids      each row's group, in place of offsets; the rows are then one token's slots
    shares   [1, M], with ids. The result is one row: the sum of each row times its share, and of any residual

With `final_offsets`, the kernel before is another grouped GEMM with these offsets, and there are no sources. The
offsets and the weights can then be read while that one still runs.
"""

from collections.abc import Mapping

from ..arguments import check_distinct_elements, check_type
from ..dtypes import INDEX_ROLES, DType
from ..errors import ArgumentError, UnsupportedError
from ..formats import AnyView
from ..views import View

LARGEST_SIZE = 1 << 30  # the kernels count rows and columns in 32 bits


def _check_factors(a: AnyView, b: AnyView) -> None:
    for view in (a, b):
        check_type(view.slot, view.dtype)
    if len(a.shape) != 2 or len(b.shape) != 3 or not b.shape[0]:
        raise ArgumentError(
            f"a has shape {a.shape} and b has {b.shape}; a grouped GEMM takes [M, K] and [G, K, N], with G above 0"
        )
    if a.shape[1] != b.shape[1]:
        hint = "; for weights stored as [G, N, K], pass b.mT" if a.shape[1] == b.shape[2] else ""
        raise ArgumentError(f"a has shape {a.shape} and b has {b.shape}: a's columns need as many rows in b{hint}")


def grouped_views(views: Mapping[str, AnyView], out_dtype: DType, is_paired: bool) -> dict[str, View]:
    """Checks them, and returns all except `b`, with an "out"."""
    _check_factors(views["a"], views["b"])
    arrays = {role: view for role, view in views.items() if role != "b" and isinstance(view, View)}
    (groups, k, n), m = views["b"].shape, arrays.get("sources", arrays["a"]).shape[0]
    n *= 1 + ("up_b" in views)
    if max(groups, m, n, k) > LARGEST_SIZE:
        raise UnsupportedError(f"a grouped GEMM's sizes are limited to 2**30; got {groups} groups of {m, n, k}")
    out_n = n // 2 if is_paired else n
    arrays.setdefault("out", View.dense("out", out_dtype, (m, out_n)))
    shapes = {"a": views["a"].shape, "offsets": (groups,), "sources": (m, 1), "preactivation": (m, n)}
    shapes |= dict.fromkeys(("bias", "gate_bias", "up_bias"), (groups, out_n))
    shapes |= dict.fromkeys(("out", "gate"), (m, out_n))
    shapes |= {"up_b": views["b"].shape, "ids": (m,)}
    if "shares" in views:
        shapes |= {"shares": (1, m), "out": (1, out_n), "residual": (1, out_n)}
    for role, view in arrays.items():
        if role not in shapes:
            raise UnsupportedError(f"{role}: a grouped GEMM takes only a bias and an activation; leave it out")
        if (found := view.shape[:-1] if role in INDEX_ROLES else view.shape) != shapes[role]:
            raise ArgumentError(f"{role} has shape {found}; for {m} rows and b {views['b'].shape}, pass {shapes[role]}")
    check_type("out", arrays["out"].dtype)
    check_distinct_elements(arrays["out"])
    return {role: view._replace(strides=view.steps) for role, view in arrays.items()}
