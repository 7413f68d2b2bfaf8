"""The cores, the steps that bridge a problem to one, and their table."""

from .base import Route
from .cublaslt.int8_as_fp16 import Int8AsFp16
from .cublaslt.microscaled import Microscaled
from .cublaslt.pointer_arrays import PointerArrays
from .cublaslt.route import CublasLt
from .decode.route import Decode
from .dot import Dot
from .empty import Empty
from .grouped.decode import GroupedDecode
from .grouped.general import GroupedGeneral
from .grouped.mma import GroupedMmaPrefill
from .grouped.prefill import GroupedPrefill
from .grouped.reference import GroupedReference
from .grouped.token import TokenDecode
from .mma.route import MmaPrefill
from .prefill.route import Prefill
from .reference import Reference

# In the order in which the default heuristic prefers them.
_LIBRARY = Microscaled(), PointerArrays(), CublasLt(), Int8AsFp16()
_PLAIN = Prefill(), MmaPrefill(), Decode(), Dot(), *_LIBRARY, Empty(), Reference()
_GROUPED = TokenDecode(), GroupedPrefill(), GroupedMmaPrefill(), GroupedDecode(), GroupedGeneral(), GroupedReference()
ROUTES: dict[str, Route] = {route.name: route for route in (*_PLAIN, *_GROUPED)}


def registered_routes() -> dict[str, str]:
    """Returns the name of each backend, with a description of what it accepts."""
    return {name: route.accepts for name, route in ROUTES.items()}
